"""What GRPO and rejection fine-tuning share: a group's advantages, and the filters that keep an episode out."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING

from workers.methods.rl.algorithm import Group
from workers.methods.rl.credit import Credit, credit_of
from workers.methods.rl.functions import Function
from workers.models.policy import Policy
from workers.models.sample import Sample
from workers.sampling.episode import Episode
from workers.training.loss import Term
from workers.training.method import Metrics
from workers.training.ranks import Ranks

if TYPE_CHECKING:  # The benchmarks use this where pydantic is not installed.
    from workers.methods.rl.settings import RlSettings

_NEAR_CERTAIN = math.log(0.99)


@dataclass
class Graded:
    episode: Episode
    advantage: float | None
    """The mean over its tokens. None if it could not be scored."""
    gibberish: bool
    repetition: bool
    sample: Sample | None
    """None if it is left out of the loss, and so of the number of tokens that the loss is divided by."""
    varies: bool = False
    """Whether its tokens' advantages differ."""


class Objective(ABC):
    """Turns groups of episodes into samples and a loss."""

    teacher: Policy | None = None
    distinct_rollouts = False
    """Whether a reply is drawn again if it leaves its episode the same as another of the group."""

    def __init__(self, settings: "RlSettings", policy: Policy, ranks: Ranks) -> None:
        """`policy` has the weights that RL starts from."""
        self._settings, self._ranks = settings, ranks
        self.advantage = Function.find("advantage", "group_mean", {"scale_advantages": settings.scale_advantages}, {})
        self._vocabulary = len(policy.renderer.tokenizer)
        self._run = settings.filters.repetition_tokens or repetition_run(settings.reply_tokens)

    @abstractmethod
    def grade(
        self, groups: Sequence[Group], temperature: float, rejected: Collection[int] = ()
    ) -> tuple[list[list[Graded]], Metrics]:
        """Each episode with its sample, and the objective's own metrics. The groups at `rejected` get no samples."""

    @abstractmethod
    def term(self, samples: Sequence[Sample], temperature: float) -> Term:
        """The loss of one update, on samples that were drawn at `temperature`."""

    def notes(self) -> list[str]:
        """What the user should know of the finished run."""
        return []

    def _with_advantages(self, groups: Sequence[Group], rejected: Collection[int]) -> list[list[Graded]]:
        """Each token of an episode that passes the filters has its advantage as its weight."""
        # Once for each group, so that the ranks agree even if the user's function draws at random.
        credits = self._ranks.all_gather([credit_of(self.advantage, group) for group in self._ranks.shard(groups)])
        return [
            [self._graded(*pair, rejected=at in rejected) for pair in zip(group.episodes, own, strict=True)]
            for at, (group, own) in enumerate(zip(groups, credits, strict=True))
        ]

    def _graded(self, episode: Episode, credit: Credit, *, rejected: bool) -> Graded:
        settings = self._settings
        gibberish, repetition = is_gibberish(episode, self._vocabulary), is_repetition(episode, self._run)
        # A masked episode's reward still counts in its group's mean.
        masked = (
            rejected
            or not episode.sampled
            or (episode.is_truncated and settings.mask_truncated)
            or (gibberish and settings.filters.gibberish == "drop")
            or (repetition and settings.filters.repetition == "drop")
        )
        if not isinstance(credit, list):
            sample = None if credit is None or masked else episode.as_sample(settings.reward_weight * credit)
            return Graded(episode, credit, gibberish, repetition, sample)
        weights = [settings.reward_weight * advantage for advantage in credit]
        sample = None if masked else replace(episode.as_sample(0.0), weights=weights)
        return Graded(episode, fmean(credit or [0.0]), gibberish, repetition, sample, varies=len(set(credit)) > 1)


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
