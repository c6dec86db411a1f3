"""The single-turn environment, whose reward is a weighted sum of parts, and the checks that say what is right.

A check is apart from what RL is paid for, so a gamed reward shows as a gap between the two.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from workers.data.problem import Message
from workers.envs.answers import ByAnswerKind, is_empty, json_object
from workers.envs.env import BatchEnv, Reward, Scorer, Turn, concurrently
from workers.envs.reading.formulas import is_formula
from workers.envs.reading.markers import HASHED, marked
from workers.envs.reading.numbers import NUMBER
from workers.envs.registry import Resources

Check = Callable[[Sequence[Turn], Sequence[Reward]], list[Reward]]
"""Given the episodes and their rewards, a verdict on each, of which `correct` and `valid` count."""


@dataclass(frozen=True)
class RubricPart:
    name: str
    score: Scorer
    weight: float
    optional: bool
    overlaps: bool = False
    """Whether `score` may be called from many threads at once, so that an episode is scored as soon as it ends."""


class RubricEnv(BatchEnv):
    def __init__(self, parts: list[RubricPart], check: Check) -> None:
        self._parts, self._check = parts, check
        self.overlaps = any(part.overlaps for part in parts)

    def step_all(self, turns: Sequence[Turn]) -> list[list[Message] | Reward]:
        return list(self.score(turns, [{} for _ in turns]))

    def overlapping_scores(self, turn: Turn) -> dict[str, Reward]:
        return {name: scores[0] for name, scores in self._overlapping([turn], ()).items()}

    def score(self, turns: Sequence[Turn], known: Sequence[Mapping[str, Reward]]) -> list[Reward]:
        """`known` has each turn's scores by the parts that have run already, which are the same parts for all."""
        if not turns:
            return []
        done = {name: [own[name] for own in known] for name in known[0]} | self._overlapping(turns, known[0])
        by_part = [done[part.name] if part.name in done else part.score(turns) for part in self._parts]
        rewards = [self._sum(scores) for scores in zip(*by_part, strict=True)]
        checked = []
        for (_, conversation), reward, verdict in zip(turns, rewards, self._check(turns, rewards), strict=True):
            valid = reward.valid and verdict.valid and not is_empty(conversation[-1])
            checked.append(unless_aborted(replace(reward, correct=verdict.correct, valid=valid), verdict))
        return checked

    def _overlapping(self, turns: Sequence[Turn], done: Collection[str]) -> dict[str, list[Reward]]:
        parts = [part for part in self._parts if part.overlaps and part.name not in done]
        scores = concurrently(lambda part: part.score(turns), parts, len(parts))
        return {part.name: own for part, own in zip(parts, scores, strict=True)}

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
        reward = Reward(None if errors else total, correct, valid, logged, "; ".join(errors) or None)
        return unless_aborted(reward, *scores)


def unless_aborted(reward: Reward, *scores: Reward) -> Reward:
    """The reward, made unscored if the stage ran out of money for any of its scores, whatever that one's weight."""
    aborted = next((score for score in scores if Resources.aborted(score.error)), None)
    return replace(reward, value=None, error=aborted.error) if aborted else reward


def by_answers(turns: Sequence[Turn], rewards: Sequence[Reward]) -> list[Reward]:
    """Only a problem with no answer is left to the reward's own verdict, if it gives one."""
    return [
        reward if turn[0].answer is None else ByAnswerKind()([turn])[0]
        for turn, reward in zip(turns, rewards, strict=True)
    ]


def by_short_answers(turns: Sequence[Turn], rewards: Sequence[Reward]) -> list[Reward]:
    """Beside a judge, an answer in prose is only its reference: hardly any good reply would equal it."""
    return [
        reward if turn[0].answer is None or _is_prose(turn[0].answer.strip()) else ByAnswerKind()([turn])[0]
        for turn, reward in zip(turns, rewards, strict=True)
    ]


def _is_prose(answer: str) -> bool:
    is_json = answer.startswith("{") and json_object(answer) is not None
    if is_json or NUMBER.fullmatch(answer) or HASHED in dict(marked(answer)) or is_formula(answer):
        return False
    # Chinese and Japanese have no spaces.
    return bool(re.search(r"\s", answer)) or sum(unicodedata.east_asian_width(each) == "W" for each in answer) > 4


def by_reward(turns: Sequence[Turn], rewards: Sequence[Reward]) -> list[Reward]:
    return [_decided(reward) for reward in rewards]


def by_scorer(scorer: Scorer) -> Check:
    return lambda turns, _: [_decided(reward) for reward in scorer(turns)] if turns else []


def _decided(reward: Reward) -> Reward:
    if reward.correct is not None or reward.value is None:
        return reward
    return replace(reward, correct=reward.is_right)
