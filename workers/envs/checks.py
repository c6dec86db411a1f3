"""Decides what is right, apart from what RL is paid for. A gamed reward shows as a gap between the two."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from workers.envs.answers import ByAnswerKind
from workers.envs.env import Reward, Scorer, Turn

Check = Callable[[Sequence[Turn], Sequence[Reward]], list[Reward]]
"""Given the episodes and their rewards, a verdict on each, of which `correct` and `valid` count."""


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
