"""The single-turn environment, whose reward is a weighted sum of parts, and the checks that say what is right.

A check is apart from what RL is paid for, so a gamed reward shows as a gap between the two.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from workers.data.problem import Message
from workers.envs.answers import ByAnswerKind, is_empty
from workers.envs.env import BatchEnv, Reward, Scorer, Turn

Check = Callable[[Sequence[Turn], Sequence[Reward]], list[Reward]]
"""Given the episodes and their rewards, a verdict on each, of which `correct` and `valid` count."""


@dataclass(frozen=True)
class RubricPart:
    name: str
    score: Scorer
    weight: float
    optional: bool


class RubricEnv(BatchEnv):
    def __init__(self, parts: list[RubricPart], check: Check) -> None:
        self._parts, self._check = parts, check

    def step_all(self, turns: Sequence[Turn]) -> list[list[Message] | Reward]:
        if not turns:
            return []
        rewards = [self._sum(scores) for scores in zip(*(part.score(turns) for part in self._parts), strict=True)]
        return [
            replace(
                reward,
                correct=verdict.correct,
                valid=reward.valid and verdict.valid and not is_empty(conversation[-1]),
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


def by_answers(turns: Sequence[Turn], rewards: Sequence[Reward]) -> list[Reward]:
    """Only a problem with no answer is left to the reward's own verdict, if it gives one."""
    return [
        reward if turn[0].answer is None else ByAnswerKind()([turn])[0]
        for turn, reward in zip(turns, rewards, strict=True)
    ]


def by_reward(turns: Sequence[Turn], rewards: Sequence[Reward]) -> list[Reward]:
    return [_decided(reward) for reward in rewards]


def by_scorer(scorer: Scorer) -> Check:
    return lambda turns, _: [_decided(reward) for reward in scorer(turns)] if turns else []


def _decided(reward: Reward) -> Reward:
    if reward.correct is not None or reward.value is None:
        return reward
    return replace(reward, correct=reward.is_right)
