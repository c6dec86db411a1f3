"""The single-turn environment: a reply's reward is the weighted sum of named parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.data.problem import Message, Problem
from workers.envs.answers import ByAnswerKind, Rule, visible
from workers.envs.env import Env, Reward
from workers.envs.user_code import explain

Turn = tuple[Problem, list[Message]]
Scorer = Callable[[Sequence[Turn]], list[Reward]]
"""A value of None with no error means that the scorer returned None."""


@dataclass(frozen=True)
class RubricPart:
    name: str
    score: Scorer
    weight: float
    optional: bool
    built_in: bool


class RubricEnv(Env):
    def __init__(self, parts: list[RubricPart], check: Scorer | None) -> None:
        self._parts, self._check = parts, check

    def step(self, problem: Problem, conversation: list[Message]) -> list[Message] | Reward:
        return self.step_all([(problem, conversation)])[0]

    def step_all(self, turns: Sequence[Turn]) -> list[list[Message] | Reward]:
        if not turns:
            return []
        scores = zip(*(part.score(turns) for part in self._parts), strict=True)
        checks = self._check(turns) if self._check else [None] * len(turns)
        return [self._combine(*each) for each in zip(turns, scores, checks, strict=True)]

    def _combine(self, turn: Turn, scores: Sequence[Reward], check: Reward | None) -> Reward:
        total, logged, errors, applied = 0.0, {}, [], False
        for part, score in zip(self._parts, scores, strict=True):
            if score.value is not None:
                total += part.weight * score.value
                logged |= {part.name: score.value} | {f"{part.name}_{k}": v for k, v in score.parts.items()}
                applied = True
            elif part.weight and (score.error or not part.optional):
                errors.append(f"{part.name}: {score.error or 'returned None'}")
        if not applied and not errors:
            errors.append("no part of the reward applies")

        if check is None:
            rules = [score for part, score in zip(self._parts, scores, strict=True) if part.built_in]
            check = next((score for score in rules if score.correct is not None), None) or answer_check(turn)
        own_verdict = next((score.correct for score in scores if score.correct is not None), None)
        correct = own_verdict if check is None else verdict(check)
        valid = bool(visible(turn[1][-1]["content"])) and all(score.valid for score in (*scores, check) if score)
        return Reward(None if errors else total, correct, valid, logged, "; ".join(errors) or None)


def answer_check(turn: Turn) -> Reward | None:
    return None if turn[0].answer is None else rule_scorer(ByAnswerKind())([turn])[0]


def verdict(check: Reward) -> bool | None:
    if check.correct is not None or check.value is None:
        return check.correct
    return check.value >= 1


def rule_scorer(rule: Rule) -> Scorer:
    def score(problem: Problem, conversation: list[Message]) -> Reward:
        try:
            return rule.score(problem, conversation[-1]["content"])
        except Exception as error:
            return Reward(None, error=explain(error))

    return lambda turns: [score(*turn) for turn in turns]
