"""The single-turn environment: a reply's reward is the weighted sum of named parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from workers.data.problem import Message, Problem
from workers.envs.answers import visible
from workers.envs.checks import Check
from workers.envs.env import Env, Reward, Scorer, Turn


@dataclass(frozen=True)
class RubricPart:
    name: str
    score: Scorer
    weight: float
    optional: bool


class RubricEnv(Env):
    def __init__(self, parts: list[RubricPart], check: Check) -> None:
        self._parts, self._check = parts, check

    def step(self, problem: Problem, conversation: list[Message]) -> list[Message] | Reward:
        return self.step_all([(problem, conversation)])[0]

    def step_all(self, turns: Sequence[Turn]) -> list[list[Message] | Reward]:
        if not turns:
            return []
        rewards = [self._sum(scores) for scores in zip(*(part.score(turns) for part in self._parts), strict=True)]
        return [
            replace(
                reward,
                correct=verdict.correct,
                valid=reward.valid and verdict.valid and bool(visible(conversation[-1]["content"])),
            )
            for (_, conversation), reward, verdict in zip(turns, rewards, self._check(turns, rewards), strict=True)
        ]

    def _sum(self, scores: Sequence[Reward]) -> Reward:
        total, logged, errors = 0.0, {}, []
        for part, score in zip(self._parts, scores, strict=True):
            if score.value is not None:
                total += part.weight * score.value
                logged[part.name] = score.value
                logged |= {f"{part.name}_{name}": value for name, value in score.parts.items()}
            elif part.weight and (score.error or not part.optional):
                errors.append(f"{part.name}: {score.error or 'returned None'}")
        weighted = [part.name for part in self._parts if part.weight]
        if not errors and not logged.keys() & (weighted or logged):
            errors.append("no part of the reward applies")
        correct = next((score.correct for score in scores if score.correct is not None), None)
        valid = all(score.valid for score in scores)
        return Reward(None if errors else total, correct, valid, logged, "; ".join(errors) or None)
