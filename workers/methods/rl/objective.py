"""Turns groups of episodes into samples: which of them carry loss, and each token's weight."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from workers.methods.rl.advantages import group_advantages, pulled_towards
from workers.methods.rl.filters import is_gibberish, is_repetition, repetition_run
from workers.methods.rl.rejection import imitation_weights
from workers.methods.rl.selection import Group
from workers.methods.rl.settings import RlSettings
from workers.models.adapters import clone_adapter
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy, load_policy
from workers.models.sample import Sample
from workers.sampling.rollout import Episode
from workers.stage.errors import StageError
from workers.training.losses import Loss, clipped_policy_loss, cross_entropy
from workers.training.ranks import Ranks


@dataclass
class Graded:
    episode: Episode
    advantage: float | None
    """None if it could not be scored."""
    gibberish: bool
    repetition: bool
    sample: Sample | None
    """None if it is left out of the loss, and so of the number of tokens that the loss is divided by."""


class Objective:
    def __init__(self, settings: RlSettings, policy: Policy, ranks: Ranks) -> None:
        """`policy` has the weights that RL starts from."""
        self._settings, self._ranks = settings, ranks
        self._vocabulary = len(policy.renderer.tokenizer)
        self._run = settings.filters.repetition_tokens or repetition_run(settings.reply_tokens)
        self._start = clone_adapter(policy) if settings.kl_weight else None
        self.teacher = _load_teacher(settings, policy) if settings.teacher else None
        self._imitates = settings.method == "rft"
        clipped = functools.partial(clipped_policy_loss, low=settings.clip_low, high=settings.clip_high)
        self.loss: Loss = cross_entropy if self._imitates else clipped

    def loss_temperature(self, sampled_at: float) -> float:
        """A policy gradient is of the distribution that was drawn from. Imitation is of the model's own."""
        return 1.0 if self._imitates else sampled_at

    def grade(self, groups: Sequence[Group], temperature: float) -> tuple[list[list[Graded]], dict[str, float | None]]:
        graded = [self._grade(group) for group in groups]
        kept = [each for group in graded for each in group if each.sample]
        metrics: dict[str, float | None] = {"time/teacher_logprobs": 0.0}
        if self._imitates:
            metrics["rft/accepted"] = len(kept) / sum(map(len, graded))
        if self._start:
            metrics["kl"] = self._pull(kept, self._start, self._settings.kl_weight, temperature)
        if self.teacher:
            started = time.monotonic()
            metrics["teacher_kl"] = self._pull(kept, self.teacher, self._settings.teacher_weight, temperature)
            metrics["time/teacher_logprobs"] = time.monotonic() - started
        return graded, metrics

    def _grade(self, group: Group) -> list[Graded]:
        settings = self._settings
        advantages = iter(group_advantages(group.rewards, scaled=settings.scale_advantages))
        graded = []
        for episode in group.episodes:
            advantage = None if episode.reward.value is None else next(advantages)
            gibberish, repetition = is_gibberish(episode, self._vocabulary), is_repetition(episode, self._run)
            # A masked episode's reward still counts in its group's mean.
            masked = (
                (episode.is_truncated and settings.mask_truncated)
                or (gibberish and settings.filters.gibberish == "drop")
                or (repetition and settings.filters.repetition == "drop")
            )
            sample = None if advantage is None or masked else episode.as_sample(settings.reward_weight * advantage)
            graded.append(Graded(episode, advantage, gibberish, repetition, sample))
        if self._imitates:
            weights = imitation_weights(group.episodes, [each.sample is not None for each in graded], settings)
            for each, weight in zip(graded, weights, strict=True):
                accepted = None if weight is None else each.episode.as_sample(weight)
                each.sample = accepted and dataclasses.replace(accepted, sampled_logprobs=[])
        return graded

    def _pull(self, kept: list[Graded], guide: Policy, weight: float, temperature: float) -> float | None:
        """Add the KL term to each token's advantage. Returns the estimate of the divergence, for a token."""
        samples = [each.sample for each in kept if each.sample]
        share = logprobs_by_sample(guide, self._ranks.share(samples), temperature)
        theirs = self._ranks.gather([logprobs.tolist() for logprobs in share])
        gaps: list[float] = []
        for each, sample, logprobs in zip(kept, samples, theirs, strict=True):
            weights = pulled_towards(sample.weights, sample.sampled_logprobs, logprobs, weight)
            each.sample = dataclasses.replace(sample, weights=weights)
            gaps += [ours - other for ours, other in zip(sample.sampled_logprobs, logprobs, strict=True)]
        return fmean(gaps) if gaps else None


def _load_teacher(settings: RlSettings, student: Policy) -> Policy:
    teacher = load_policy(settings.model_copy(update={"model": settings.teacher}))
    theirs = teacher.renderer.tokenizer.get_vocab()
    if any(theirs.get(token) != number for token, number in student.renderer.tokenizer.get_vocab().items()):
        raise StageError(
            f"the teacher {teacher.source.id} has another vocabulary than {student.source.id}, so it cannot score "
            "its tokens. Set rl.teacher to a model of the same family."
        )
    if teacher.max_length < student.max_length:
        raise StageError(f"the teacher {teacher.source.id} takes {teacher.max_length} tokens. Lower rl.max_length.")
    return teacher
