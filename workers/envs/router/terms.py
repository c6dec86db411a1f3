"""How often a trajectory earns each term of the shaped reward. The settings say the same in words."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from workers.envs.router.actions import Step


@dataclass(frozen=True)
class Trajectory:
    steps: Sequence[Step]
    right: Collection[str]
    """Those of its answers that the task calls right."""
    partly_right: Collection[str]
    """Those for which the task's own reward is above 0."""
    max_steps: int
    workers: int

    @property
    def finished(self) -> bool:
        return self.steps[-1].action == "finish"

    @property
    def answer(self) -> str | None:
        return self.steps[-1].answer if self.finished else None

    @property
    def heard(self) -> set[str | None]:
        """The workers that answered or verified."""
        return {step.tag for step in self.steps if step.tag and step.answer and not step.error}


def count_terms(trajectory: Trajectory) -> dict[str, int]:
    """A bonus is earned once at most, so that none can be farmed. Four of the penalties count each time."""
    steps, answer, finished = trajectory.steps, trajectory.answer, trajectory.finished
    correct = answer in trajectory.right
    partial = not correct and answer in trajectory.partly_right
    short = 2 * len(steps) <= trajectory.max_steps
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
        "diversity": len(trajectory.heard) > 1,
        "cross_verify": any(step.tag != authors[step.answer] for step in verdicts),
        "early_exit": correct and short,
        "single_model": len(trajectory.heard) == 1 < trajectory.workers,
        "long_wrong": not correct and not short,
        "error_recover": correct and any(s.error or (s.verdict is False and s.answer != answer) for s in steps),
        "intermediate_answer": any(step.answer in trajectory.right for _, step in calls),
        "clear_verification": bool(verdicts),
        "stuck_same_worker": sum(one.tag == then.tag and _let_down(one, between) for one, between, then in follow_ups),
        "low_confidence_switch": any(one.confidence == "low" and one.tag != then.tag for one, _, then in follow_ups),
    }
    return {name: int(count or 0) for name, count in terms.items()}


def _let_down(call: Step, after: Sequence[Step]) -> bool:
    return bool(call.error) or call.confidence == "low" or any(step.verdict is False for step in after)
