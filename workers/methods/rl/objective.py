"""What GRPO and rejection fine-tuning share: a group's advantages, and the filters that keep an episode out."""

import itertools
import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from workers.models.policy import Policy
from workers.models.sample import Sample
from workers.sampling.rollout import Episode
from workers.training.method import Loss, Metrics
from workers.training.ranks import Ranks

if TYPE_CHECKING:  # The benchmarks use this where pydantic is not installed.
    from workers.methods.rl.settings import RlSettings

_NEAR_CERTAIN = math.log(0.99)


@dataclass(frozen=True)
class Group:
    """The episodes of one problem."""

    environment: str
    episodes: list[Episode]

    @property
    def rewards(self) -> list[float]:
        return [episode.reward.value for episode in self.episodes if episode.reward.value is not None]

    @property
    def policy_version(self) -> int:
        return min(episode.policy_version for episode in self.episodes)


@dataclass
class Graded:
    episode: Episode
    advantage: float | None
    """None if it could not be scored."""
    gibberish: bool
    repetition: bool
    sample: Sample | None
    """None if it is left out of the loss, and so of the number of tokens that the loss is divided by."""


class Objective(ABC):
    """Turns groups of episodes into samples and a loss."""

    loss: Loss
    loss_temperature: float | None = None
    """Of the distribution that the loss is of. None is the one that was drawn from, as a policy gradient needs."""
    teacher: Policy | None = None
    distinct_rollouts = False
    """Whether a reply is drawn again if it leaves its episode the same as another of the group."""

    def __init__(self, settings: "RlSettings", policy: Policy, ranks: Ranks) -> None:
        """`policy` has the weights that RL starts from."""
        self._settings, self._ranks = settings, ranks
        self._vocabulary = len(policy.renderer.tokenizer)
        self._run = settings.filters.repetition_tokens or repetition_run(settings.reply_tokens)

    @abstractmethod
    def grade(self, groups: Sequence[Group], temperature: float) -> tuple[list[list[Graded]], Metrics]:
        """Each episode with its sample, and the objective's own metrics."""

    def _with_advantages(self, group: Group) -> list[Graded]:
        """Each token of an episode that passes the filters has the episode's advantage as its weight."""
        settings = self._settings
        advantages = iter(group_advantages(group.rewards, scaled=settings.scale_advantages))
        graded = []
        for episode in group.episodes:
            advantage = None if episode.reward.value is None else next(advantages)
            gibberish, repetition = is_gibberish(episode, self._vocabulary), is_repetition(episode, self._run)
            # A masked episode's reward still counts in its group's mean.
            masked = (
                not episode.sampled
                or (episode.is_truncated and settings.mask_truncated)
                or (gibberish and settings.filters.gibberish == "drop")
                or (repetition and settings.filters.repetition == "drop")
            )
            sample = None if advantage is None or masked else episode.as_sample(settings.reward_weight * advantage)
            graded.append(Graded(episode, advantage, gibberish, repetition, sample))
        return graded


def group_advantages(rewards: Sequence[float], *, scaled: bool = True) -> list[float]:
    """Each reward's distance from the group's mean; if `scaled`, in standard deviations."""
    # Rounding must not turn equal rewards into a signal, which the division would blow up.
    if not rewards or math.isclose(min(rewards), max(rewards), abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.pstdev(rewards) if scaled else 1.0
    return [(reward - mean) / deviation for reward in rewards]


def is_gibberish(episode: Episode, vocabulary: int) -> bool:
    """Whether it drew a rare token that the policy itself thought far less likely than chance."""
    # A tokenizer numbers its tokens from common to rare.
    rare, unlikely = min(100_000, vocabulary // 2), -math.log(vocabulary) - 2
    drawn = zip(episode.sampled, episode.logprobs, strict=True)
    return any(episode.tokens[at] > rare and logprob < unlikely for at, logprob in drawn)


def is_repetition(episode: Episode, run: int) -> bool:
    """Whether a reply has `run` near-certain tokens in a row."""
    return any(
        certain and len(list(tokens)) >= run
        for reply in episode.replies
        for certain, tokens in itertools.groupby(reply.logprobs, lambda logprob: logprob > _NEAR_CERTAIN)
    )


def repetition_run(max_tokens: int) -> int:
    """A run that fits in a reply, or the filter could never fire."""
    return min(128, math.ceil(0.75 * max_tokens))
