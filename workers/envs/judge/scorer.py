"""Scores episodes by asking a model."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace

from workers.data.problem import Message
from workers.envs.env import Reward, Turn, concurrently
from workers.envs.judge import prompt
from workers.envs.judge.settings import JudgeSettings
from workers.envs.judge.verdicts import Verdict, Verdicts
from workers.envs.router.account import OUT_OF_MONEY, Account
from workers.envs.router.client import NO_CONNECTION, OutOfMoney, Reply
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

_CHECK_PASSES_AT = 0.7
_OUTAGE = re.compile(rf"HTTP (?:429|5\d\d)|timed out|{NO_CONNECTION}")
# After so many such failures in a row, a stage would only go on sampling what nothing scores.
_OUTAGE_CALLS = 100


class Judge:
    overlaps = True

    def __init__(
        self, name: str, settings: JudgeSettings, account: Account, concurrency: int | None, *, is_check: bool = False
    ) -> None:
        self._name, self._settings = name, settings
        self._pass_at = settings.pass_at or (_CHECK_PASSES_AT if is_check else None)
        self._client = account.judge_client(name, settings.worker(), concurrency)
        self._verdicts = account.shared(Verdicts)
        self._failures_in_a_row = 0
        if settings.price_in is None:
            print(f"{name} has no price_in and price_out, so its calls count as free", flush=True)

    def __call__(self, turns: Sequence[Turn]) -> list[Reward]:
        # Equal episodes get one thread between them, or they would hold the others' places while they wait.
        cases = [prompt.case_of(*turn, with_reference=self._settings.reference) for turn in turns]
        keys = list(map(_digest, cases))
        distinct = {key: (case, problem.id) for key, case, (problem, _) in zip(keys, cases, turns, strict=True)}
        rewards = concurrently(lambda pair: self._score(*pair), list(distinct.values()), self._client.concurrency)
        by_key = dict(zip(distinct, rewards, strict=True))
        return [by_key[key] for key in keys]

    def _score(self, case: JsonObject, problem_id: str) -> Reward:
        verdict = self._verdict(case, prompt.LABEL, problem_id)
        if verdict.score is not None and prompt.states_score(case, verdict.score):
            # No reply can hold a label that is made from its own digest.
            verdict = self._verdict(case, f"{prompt.LABEL}-{_digest(case)[:12]}", problem_id)
        if verdict.score is None:
            return Reward(None, error=verdict.error)
        value = verdict.score / self._settings.scale
        return Reward(value, correct=None if self._pass_at is None else value >= self._pass_at)

    def _verdict(self, case: JsonObject, label: str, problem_id: str) -> Verdict:
        messages, worker = prompt.request(case, self._settings.rubric, self._settings.scale, label), self._client.worker
        # The tag stands for the server, whose address may change.
        key = _digest([self._client.tag, worker.model, worker.max_tokens, worker.request, messages])
        about = {"part": self._name, "id": problem_id, "reply": case["reply"]}
        return self._verdicts.get(key, lambda: self._ask(messages, label), about)

    def _ask(self, messages: list[Message], label: str) -> Verdict:
        try:
            reply = self._client.ask(messages, lambda reply: self._vetted(reply, label))
        except OutOfMoney:
            return Verdict(None, error=OUT_OF_MONEY)
        self._fail_in_an_outage(reply)
        if reply.error:
            return Verdict(None, error=reply.why)
        return Verdict(prompt.read_score(reply.text, self._settings.scale, label), reply.text)

    def _vetted(self, reply: Reply, label: str) -> Reply:
        if reply.cut_off:
            return replace(reply, error="cut-off verdict", cause=reply.cut_off)
        try:
            prompt.read_score(reply.text, self._settings.scale, label)
        except prompt.UnreadableVerdict as why:
            return replace(reply, error="unreadable verdict", cause=f"{why}. It ends {reply.text[-80:]!r}")
        return reply

    def _fail_in_an_outage(self, reply: Reply) -> None:
        """A stage that fails can resume, whereas episodes that it saved as unscored would stay so."""
        self._failures_in_a_row = self._failures_in_a_row + 1 if _OUTAGE.fullmatch(reply.error or "") else 0
        is_gone = reply.error == NO_CONNECTION and not self._client.is_reachable()
        if is_gone or self._failures_in_a_row >= _OUTAGE_CALLS:
            raise StageError(
                f"{self._client.who} does not answer: {str(reply.why).rstrip('.')}. Check its url, or raise "
                "router.api.timeout or router.api.retries. Then run this again: what it has scored is kept."
            )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]
