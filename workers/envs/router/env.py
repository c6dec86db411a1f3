"""The router's environment. The task's own reward judges the answers, and the shaped reward the way to them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from workers.data.problem import Message, Problem
from workers.envs.env import Env, Limit, Reward, Script, ScriptedEnv, Turn, concurrently
from workers.envs.router import actions
from workers.envs.router.account import OUT_OF_MONEY, Account
from workers.envs.router.actions import Step, read_action, steps_of
from workers.envs.router.client import Client, OutOfMoney
from workers.envs.router.settings import ProtocolSettings, RouterSettings

ALWAYS = "always_"
"""With a tag after it, names the baseline that always calls that worker."""
# Each worker has a limit of its own, so that calls which wait for one do not hold up those to another.
_MOST_THREADS = 512


class Dispatcher:
    """Carries out the policy's actions, and knows nothing of rewards."""

    def __init__(self, protocol: ProtocolSettings, account: Account) -> None:
        self.protocol = protocol
        self.clients: Mapping[str, Client] = account.clients(protocol.endpoints)

    def answer(self, problem: Problem, conversation: list[Message]) -> Message | list[Step]:
        """The next message, or all the steps of an episode that has finished."""
        earlier = steps_of(conversation)
        step = read_action(conversation[-1]["content"], self.clients, earlier)
        if step.action == "finish":
            return [*earlier, step]
        if len(earlier) + 1 >= self.protocol.max_steps_per_traj:
            return actions.last_observation(step)
        if step.tag is None:
            return actions.observation(step)
        reply = self.clients[step.tag].ask(actions.request(problem, step))
        if reply.error:
            return actions.observation(replace(step, error=reply.error))
        step, reasoning = actions.read_reply(step, reply.text)
        return actions.observation(step, reasoning[max(0, len(reasoning) - self.protocol.reply_characters) :])


class RouterEnv(ScriptedEnv):
    def __init__(self, settings: RouterSettings, task: Env, account: Account) -> None:
        self.dispatcher = Dispatcher(settings, account)
        self.max_turns = settings.max_steps_per_traj
        self._weights, self._task = settings.rewards.model_dump(), task

    def start(self, problem: Problem) -> list[Message]:
        return actions.opening(self.dispatcher.protocol, problem)

    def step_all(self, turns: Sequence[Turn]) -> list[list[Message] | Reward]:
        outcomes = concurrently(self._answer, turns, _MOST_THREADS)
        ended = {at: (turns[at][0], steps) for at, steps in enumerate(outcomes) if isinstance(steps, tuple)}
        # Judged here, in one thread: the task's reward may be a function of the user's. Only one whose calls overlap
        # gets the answers of several episodes at once.
        together = [list(ended.values())] if getattr(self._task, "overlaps", False) else [[e] for e in ended.values()]
        rewards = iter([reward for episodes in together for reward in self._score_all(episodes)])
        return [next(rewards) if isinstance(outcome, tuple) else outcome for outcome in outcomes]

    def cut_off(self, problem: Problem, conversation: list[Message], limit: Limit) -> Reward:
        return self._score_all([(problem, steps_of(conversation))])[0]

    def baselines(self, answers: Mapping[str, Sequence[str]]) -> dict[str, list[Script]]:
        """Besides the fixed answers, always calling one worker and giving its answer."""
        fixed: dict[str, list[Script]] = {name: [[f"finish {text}"] for text in own] for name, own in answers.items()}
        return fixed | {ALWAYS + tag.removeprefix("@"): [[tag, "finish"]] for tag in self.dispatcher.clients}

    def _answer(self, turn: Turn) -> list[Message] | tuple[Step, ...] | Reward:
        try:
            outcome = self.dispatcher.answer(*turn)
        except OutOfMoney:
            return Reward(None, error=OUT_OF_MONEY)
        return tuple(outcome) if isinstance(outcome, list) else [outcome]

    def _score_all(self, episodes: Sequence[tuple[Problem, Sequence[Step]]]) -> list[Reward]:
        answers = [list(dict.fromkeys(step.answer for step in steps if step.answer)) for _, steps in episodes]
        chats = [
            (problem, [*problem.messages, {"role": "assistant", "content": answer}])
            for (problem, _), own in zip(episodes, answers, strict=True)
            for answer in own
        ]
        outcomes = iter(self._task.step_all(chats))
        judged = [{a: r for a in own if isinstance(r := next(outcomes), Reward)} for own in answers]
        return [self._score(steps, own) for (_, steps), own in zip(episodes, judged, strict=True)]

    def _score(self, steps: Sequence[Step], judged: Mapping[str, Reward]) -> Reward:
        if any(Account.aborted(reward.error) for reward in judged.values()):
            return Reward(None, error=OUT_OF_MONEY)
        answer = steps[-1].answer if steps[-1].action == "finish" else None
        final, workers = judged.get(answer or ""), len(self.dispatcher.clients)
        if final and final.value is None:
            return replace(final, parts={}, answer=answer)
        counts = _count_terms(steps, answer, judged, self.max_turns, workers)
        parts = {name: self._weights[name] * count + 0.0 for name, count in counts.items()}
        return Reward(
            sum(parts.values()),
            correct=bool(counts["correct"]),
            valid=bool(final and final.valid) and all(step.action != "invalid" for step in steps),
            parts=parts,
            answer=answer or "",
            diversity=_workers_heard(steps) / workers,
        )


def _workers_heard(steps: Sequence[Step]) -> int:
    """How many different workers gave an answer or verified one."""
    return len({step.tag for step in steps if step.tag and step.answer and not step.error})


def _count_terms(
    steps: Sequence[Step], answer: str | None, judged: Mapping[str, Reward], max_steps: int, workers: int
) -> dict[str, int]:
    """How often each term of the shaped reward is earned. A bonus counts once at most, so that none can be farmed.

    `answer` is the final one, and `judged` has the task's own reward for each answer of the episode.
    """
    right = {text for text, reward in judged.items() if reward.is_right}
    partly_right = {text for text, reward in judged.items() if (reward.value or 0) > 0}
    finished, heard = steps[-1].action == "finish", _workers_heard(steps)
    correct = answer in right
    partial = not correct and answer in partly_right
    short = 2 * len(steps) <= max_steps
    verdicts = [step for step in steps if step.verdict is not None]
    last_verdict = {step.answer: step.verdict for step in verdicts}
    calls = [(at, step) for at, step in enumerate(steps) if step.action == "call"]
    authors = {step.answer: step.tag for _, step in reversed(calls)}
    follow_ups = [(one, steps[at + 1 : later], then) for (at, one), (later, then) in pairwise(calls)]
    moves = [(step.action, step.tag) for step in steps]
    terms = {
        "correct": correct,
        "partial": partial,
        "wrong": not correct and not partial,
        "plan_first": steps[0].action == "plan",
        "verify_finish": finished and answer in last_verdict,
        "no_verify": finished and answer not in last_verdict,
        "sig_correct": answer is not None and last_verdict.get(answer, False in last_verdict.values()),
        "sig_ignored": last_verdict.get(answer) is False,
        "step_cost": len(steps),
        "max_step": not finished,
        "repeat3": sum(moves[at - 2] == moves[at - 1] == moves[at] for at in range(2, len(moves))),
        "plan_late": sum(step.action == "plan" for step in steps[1:]),
        "diversity": heard > 1,
        "cross_verify": any(step.tag != authors[step.answer] for step in verdicts),
        "early_exit": correct and short,
        "single_model": heard == 1 < workers,
        "long_wrong": not correct and not short,
        "error_recover": correct and any(s.error or (s.verdict is False and s.answer != answer) for s in steps),
        "intermediate_answer": any(step.answer in right for _, step in calls),
        "clear_verification": bool(verdicts),
        "stuck_same_worker": sum(one.tag == then.tag and _let_down(one, between) for one, between, then in follow_ups),
        "low_confidence_switch": any(one.confidence == "low" and one.tag != then.tag for one, _, then in follow_ups),
    }
    return {name: int(count or 0) for name, count in terms.items()}


def _let_down(call: Step, after: Sequence[Step]) -> bool:
    return bool(call.error) or call.confidence == "low" or any(step.verdict is False for step in after)
