"""GRPO: a clipped policy loss on group advantages, with KL penalties towards the starting policy and a teacher."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

import torch

from workers.methods.rl.objective import Graded, Group, Objective
from workers.models.adapters import clone_adapter
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy, load_policy
from workers.stage.errors import StageError
from workers.training.method import Metrics
from workers.training.ranks import Ranks

if TYPE_CHECKING:  # The benchmarks use this where pydantic is not installed.
    from workers.methods.rl.settings import RlSettings


def clipped_policy_loss(
    logprobs: torch.Tensor,
    advantages: torch.Tensor,
    sampled_logprobs: torch.Tensor,
    low: float = 0.2,
    high: float = 0.2,
) -> torch.Tensor:
    ratio = (logprobs - sampled_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def with_kl_penalty(
    advantages: Sequence[float], logprobs: Sequence[float], reference_logprobs: Sequence[float], weight: float
) -> list[float]:
    """Tokens' advantages with a term whose policy gradient is the gradient of KL(policy || reference)."""
    tokens = zip(advantages, logprobs, reference_logprobs, strict=True)
    return [advantage + weight * (reference - own) for advantage, own, reference in tokens]


class Grpo(Objective):
    def __init__(self, settings: "RlSettings", policy: Policy, ranks: Ranks) -> None:
        super().__init__(settings, policy, ranks)
        self._reference = clone_adapter(policy) if settings.kl_weight else None
        self.teacher = _load_teacher(settings, policy) if settings.teacher else None
        self.loss = functools.partial(clipped_policy_loss, low=settings.clip_low, high=settings.clip_high)

    def grade(self, groups: Sequence[Group], temperature: float) -> tuple[list[list[Graded]], Metrics]:
        graded = [self._with_advantages(group) for group in groups]
        kept = [each for group in graded for each in group if each.sample]
        metrics: Metrics = {"time/teacher_logprobs": 0.0}
        if self._reference:
            metrics["kl"] = self._penalize(kept, self._reference, self._settings.kl_weight, temperature)
        if self.teacher:
            started = time.monotonic()
            metrics["teacher_kl"] = self._penalize(kept, self.teacher, self._settings.teacher_weight, temperature)
            metrics["time/teacher_logprobs"] = time.monotonic() - started
        return graded, metrics

    def _penalize(self, kept: list[Graded], reference: Policy, weight: float, temperature: float) -> float | None:
        """Add the KL penalty to each token's advantage. Returns the estimate of the divergence, for a token."""
        samples = [each.sample for each in kept if each.sample]
        shard = logprobs_by_sample(reference, self._ranks.shard(samples), temperature)
        theirs = self._ranks.all_gather([logprobs.tolist() for logprobs in shard])
        gaps: list[float] = []
        for each, sample, logprobs in zip(kept, samples, theirs, strict=True):
            weights = with_kl_penalty(sample.weights, sample.sampled_logprobs, logprobs, weight)
            each.sample = dataclasses.replace(sample, weights=weights)
            gaps += [ours - other for ours, other in zip(sample.sampled_logprobs, logprobs, strict=True)]
        return fmean(gaps) if gaps else None


def _load_teacher(settings: "RlSettings", student: Policy) -> Policy:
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
