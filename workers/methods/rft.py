"""Rejection fine-tuning: cross-entropy on the episodes of each group that are accepted."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

from workers.methods.rl.algorithm import Group
from workers.methods.rl.objective import Graded, Objective
from workers.methods.rl.settings import RlSettings
from workers.methods.sft import cross_entropy
from workers.models.policy import Policy
from workers.models.sample import Sample
from workers.sampling.episode import Episode
from workers.training.loss import Term
from workers.training.method import Metrics
from workers.training.ranks import Ranks


class Rft(Objective):
    def __init__(self, settings: RlSettings, policy: Policy, ranks: Ranks) -> None:
        super().__init__(settings, policy, ranks)
        self.distinct_rollouts = settings.rft_force_diverse_rollouts

    def grade(
        self, groups: Sequence[Group], temperature: float, rejected: Collection[int] = ()
    ) -> tuple[list[list[Graded]], Metrics]:
        graded = self._with_advantages(groups, rejected)
        for group, members in zip(groups, graded, strict=True):
            weights = imitation_weights(group.episodes, [each.sample is not None for each in members], self._settings)
            for each, weight in zip(members, weights, strict=True):
                accepted = None if weight is None else each.episode.as_sample(weight)
                each.sample = accepted and replace(accepted, sampled_logprobs=[])
        share = fmean(each.sample is not None for members in graded for each in members)
        return graded, {"time/teacher_logprobs": 0.0, "rft/accepted": share}

    def term(self, samples: Sequence[Sample], temperature: float) -> Term:
        return Term(samples, cross_entropy)  # At temperature 1: imitation trains the model's own distribution.


def imitation_weights(group: Sequence[Episode], allowed: Sequence[bool], settings: RlSettings) -> list[float | None]:
    """None for an episode that is rejected. Only those that are `allowed` can be accepted."""
    rewards = {at: episode.reward.value for at, episode in enumerate(group) if episode.reward.value is not None}
    mean = fmean(rewards.values()) if rewards else 0.0
    distinct: dict[tuple[int, ...], int] = {}
    for at in sorted(rewards, key=lambda at: -rewards[at]):
        episode = group[at]
        good = not settings.rft_accept_exact_only and rewards[at] > 0 and rewards[at] >= mean - 1e-12
        # Imitation copies the faults of an episode too: a wrong form, or not stopping.
        sound = episode.reward.valid and episode.stop_reason == "stop" and not episode.is_truncated
        if allowed[at] and sound and (episode.reward.is_right or good):
            distinct.setdefault(tuple(episode.tokens), at)
    accepted = list(distinct.values())[: settings.rft_keep_best]

    weights: list[float | None] = [None] * len(group)
    for at in accepted:
        diversity = _diversity(group[at], [group[other] for other in accepted if other != at])
        weights[at] = settings.rft_diversity_boost if diversity >= settings.rft_diversity_threshold else 1.0
    return weights


def _diversity(episode: Episode, others: Sequence[Episode]) -> float:
    """The environment's value, or else how little the episode has in common with the nearest of the others."""
    if episode.reward.diversity is not None:
        return episode.reward.diversity
    own = _pairs(episode)
    return min((1 - len(own & theirs) / len(own | theirs) for theirs in map(_pairs, others)), default=0.0)


def _pairs(episode: Episode) -> set[tuple[int, int]]:
    return set(pairwise([-1, *(episode.tokens[at] for at in episode.sampled)]))
