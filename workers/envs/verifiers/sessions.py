"""A verifiers environment's tasks as problems, and its episodes as sessions."""

import hashlib
import itertools
import json
from collections import Counter
from contextlib import closing
from typing import Any

from workers.chat.offering import with_tools
from workers.data.problem import Message, Problem
from workers.envs.env import Limit, Reward
from workers.envs.session import Session, SessionFactory
from workers.envs.verifiers.process import Bridge, bridge_to, close_bridge
from workers.envs.verifiers.settings import VerifiersOptions, hide_services
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

CONTENT = "task_content"
"""The column that is equal for equal tasks, wherever they are in a taskset."""
_KEY, _PROMPT, _SOURCE = "task_key", "task_prompt", "task_source"
_episodes = itertools.count()


class VerifiersError(Exception):
    """It leaves an episode unscored."""


def problems_of(options: VerifiersOptions) -> list[Problem]:
    tasks = bridge_to(options).ask("tasks")["tasks"]
    # Tasks that are mostly alike must take their seed from their place.
    by_place = len({task["content"] for task in tasks}) <= len(tasks) / 2
    distinct = tasks if by_place else {task["content"]: task for task in tasks}.values()
    prompts = Counter(_digest(task["messages"]) for task in distinct)
    source = options.model_dump(mode="json", include={"verifiers", "args", "tasks"})
    problems: dict[str, Problem] = {}
    for place, task in enumerate(tasks):
        messages, content = task["messages"], _digest([task["content"], place if by_place else None])
        # The corpus tells problems apart by their prompts, and a game has one prompt for all. No policy sees this.
        if prompts[_digest(messages)] > 1 or not _last_question(messages):
            messages = [*messages, {"role": "user", "content": f"(task {content})"}]
        info = task["columns"] | {_KEY: task["key"], CONTENT: content, _PROMPT: _digest(_last_question(messages))}
        problems.setdefault(content, Problem(content, messages, info=info | {_SOURCE: source}))
    if repeats := len(tasks) - len(problems):
        print(f"{options.verifiers}: left out {repeats} tasks that repeat an earlier one", flush=True)
    return list(problems.values())


class VerifiersSessions(SessionFactory):
    def __init__(self, options: VerifiersOptions) -> None:
        self._options = options
        self._used = {repr(options): options}

    def whole_opening(self, problem: Problem) -> list[Message]:
        with closing(self.session(problem)) as session:
            return session.open(problem.messages)

    def session(self, problem: Problem) -> Session:
        own, source = self._options, problem.info.get(_SOURCE)
        if not source or source["verifiers"].rpartition("/")[2] != own.verifiers.rpartition("/")[2]:
            raise StageError(
                f"the problem {problem.id} is not one of the tasks of {own.verifiers}, which plays no others. To mix "
                "it with other problems, name it in rl.environments or rl.eval.environments"
            )
        # A split may come from the same environment with other args. Those that are ours may hide an address.
        ours = hide_services(own.args)
        args = own.args | {name: value for name, value in source["args"].items() if ours.get(name) != value}
        options = own.model_copy(update={"args": args, "tasks": source["tasks"]})
        return _Session(self._used.setdefault(repr(options), options), problem)

    def close(self) -> None:
        for options in self._used.values():
            close_bridge(options)


class _Session(Session):
    def __init__(self, options: VerifiersOptions, problem: Problem) -> None:
        self._options, self._problem, self._number = options, problem, next(_episodes)
        self._bridge: Bridge | None = None

    def open(self, opening: list[Message]) -> list[Message]:
        self._bridge = bridge_to(self._options)
        answer = self._ask("open", key=self._problem.info[_KEY])
        if "messages" not in answer:
            raise VerifiersError("the episode ended before the policy's first reply")
        messages = self._as_the_stage_has_it(answer["messages"], opening)
        return with_tools(messages, answer["tools"]) if answer["tools"] else messages

    def step(self, conversation: list[Message]) -> list[Message] | Reward:
        reply = conversation[-1]
        answer = self._ask("reply", reply=reply | {"token_ids": None}, tokens=len(reply.get("token_ids", ())))
        return _reward(answer) if "reward" in answer else list(answer["messages"])

    def cut_off(self, conversation: list[Message], limit: Limit) -> Reward:
        return _reward(self._ask("stop", why="max_turns" if limit == "max_turns" else "max_total_tokens"))

    def close(self) -> None:
        if self._bridge:
            self._bridge.send("close", episode=self._number)

    def _ask(self, action: str, **fields: Any) -> JsonObject:
        assert self._bridge
        if "error" in (answer := self._bridge.ask(action, episode=self._number, **fields)):
            raise VerifiersError(answer["error"])
        return answer

    def _as_the_stage_has_it(self, messages: list[Message], opening: list[Message]) -> list[Message]:
        """The corpus may have added `task.system`, and the robustness stage rewords the question."""
        question, original = _last_question(opening), self._problem.info[_PROMPT]
        if _digest(question) != original:
            if not any(_digest(message["content"]) == original for message in messages):
                raise VerifiersError("the environment writes its own opening, which cannot be reworded")
            messages = [
                each | {"content": question} if _digest(each["content"]) == original else each for each in messages
            ]
        return [opening[0], *messages] if opening[0]["role"] == "system" != messages[0]["role"] else messages


def _reward(answer: JsonObject) -> Reward:
    return Reward(answer["reward"], correct=answer["reward"] >= 1, parts=answer["parts"])


def _last_question(messages: list[Message]) -> str:
    return next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).hexdigest()
