"""GRPO and its variants: a policy loss on advantages, with KL penalties towards the starting policy and a teacher."""

import functools
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING

import torch

from workers.methods.rl.algorithm import Group
from workers.methods.rl.losses import dapo
from workers.methods.rl.objective import Graded, Objective
from workers.methods.rl.policy_loss import MicroBatchTokens, PolicyLoss, Rescored
from workers.methods.rl.teacher import Scoring, Teacher
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy
from workers.models.reference import Reference
from workers.models.sample import Sample
from workers.training.loss import Targets, Term
from workers.training.method import Metrics
from workers.training.ranks import Ranks

if TYPE_CHECKING:  # The benchmarks use this where pydantic is not installed.
    from workers.methods.rl.settings import RlSettings


def clipped_policy_loss(targets: Targets, low: float = 0.2, high: float = 0.2) -> torch.Tensor:
    """The default `rl.loss`, as the loss of a `Term` of any samples."""
    return dapo(MicroBatchTokens(targets, len(targets.logprobs) / len(targets.samples)), low, high)


def with_kl_penalty(
    advantages: Sequence[float], logprobs: Sequence[float], reference_logprobs: Sequence[float], weight: float
) -> list[float]:
    """Tokens' advantages with a term whose policy gradient is the gradient of KL(policy || reference)."""
    tokens = zip(advantages, logprobs, reference_logprobs, strict=True)
    return [advantage + weight * (reference - own) for advantage, own, reference in tokens]


class Grpo(Objective):
    def __init__(self, settings: "RlSettings", policy: Policy, ranks: Ranks) -> None:
        super().__init__(settings, policy, ranks)
        self._policy, self.advantage = policy, settings.function("advantage")
        self._reference = Reference(policy) if settings.keeps_reference else None
        has_teacher = settings.teacher or settings.teacher_context
        self._teacher = Teacher(settings, policy, self._reference) if has_teacher else None
        self.teacher = self._teacher.model if self._teacher else None
        # At the defaults, a run logs the very keys that stored runs have.
        records = settings.loss != "dapo" or settings.updates_in_a_step > 1
        self._loss = PolicyLoss(settings.function("loss"), settings.importance_cap, records)

    def grade(
        self, groups: Sequence[Group], temperature: float, rejected: Collection[int] = ()
    ) -> tuple[list[list[Graded]], Metrics]:
        settings, graded = self._settings, self._with_advantages(groups, rejected)
        places = [
            (group, each) for group, members in zip(groups, graded, strict=True) for each in members if each.sample
        ]
        samples = [Rescored(**vars(each.sample)) for _, each in places]
        metrics: Metrics = {"time/teacher_logprobs": 0.0}
        if self._reference and settings.kl_weight:
            theirs = self._score(self._reference.logprobs, samples, temperature)
            metrics["kl"] = _divergence(samples, theirs)
            samples = self._penalized(samples, theirs, "reference_logprobs", "kl_weight")
        if self._teacher:
            started = time.monotonic()
            views = [self._teacher.view(each.episode, group) for group, each in places]
            theirs = self._score(self._teacher.logprobs, views, temperature)
            metrics["teacher_kl"] = _divergence(samples, theirs)
            if settings.teacher_context:
                targets = sum(len(sample.targets) for sample in samples)
                metrics["teacher_coverage"] = sum(map(len, theirs)) / targets if targets else None
            samples = self._penalized(samples, theirs, "teacher_logprobs", "teacher_weight")
            metrics["time/teacher_logprobs"] = time.monotonic() - started
        if settings.importance_cap and settings.updates_in_a_step > 1:
            samples = self._with_old_logprobs(samples, temperature)
        for (_, each), sample in zip(places, samples, strict=True):
            each.sample = sample
        return graded, metrics

    def term(self, samples: Sequence[Sample], temperature: float) -> Term:
        return self._loss.term(samples, temperature)

    def notes(self) -> list[str]:
        if self._loss.reads_advantages is not False:
            return []
        return [
            f"rl.loss={self._loss.function.name} never read tokens.advantages, so the reward had no effect. Nor had "
            "rl.kl_weight or a teacher, unless the function applies them itself"
        ]

    def _score(self, scoring: Scoring, samples: Sequence[Sample | None], temperature: float) -> list[list[float]]:
        """The ranks share the work. None gets no log-probabilities."""
        own = scoring(self._ranks.shard([sample for sample in samples if sample]), temperature)
        found = iter(self._ranks.all_gather([logprobs.tolist() for logprobs in own]))
        return [next(found) if sample else [] for sample in samples]

    def _penalized(
        self, samples: list[Rescored], theirs: list[list[float]], field: str, setting: str
    ) -> list[Rescored]:
        """A loss that has `setting` among its parameters applies the penalty itself."""
        weight = 0.0 if setting in self._loss.function.arguments else getattr(self._settings, setting)
        penalized = []
        for sample, scored in zip(samples, theirs, strict=True):
            logprobs = scored + sample.sampled_logprobs[len(scored) :]
            weights = with_kl_penalty(sample.weights, sample.sampled_logprobs, logprobs, weight)
            penalized.append(replace(sample, **{"weights": weights, field: logprobs}))  # type: ignore[arg-type]
        return penalized

    def _with_old_logprobs(self, samples: list[Rescored], temperature: float) -> list[Rescored]:
        run = [each if any(each.weights) or not self._loss.function.is_built_in else None for each in samples]
        old = self._score(functools.partial(logprobs_by_sample, self._policy), run, temperature)
        return [replace(sample, old_logprobs=logprobs) for sample, logprobs in zip(samples, old, strict=True)]


def _divergence(samples: Sequence[Sample], theirs: list[list[float]]) -> float | None:
    """The estimate for a token, over those that were scored."""
    pairs = (zip(sample.sampled_logprobs, scored, strict=False) for sample, scored in zip(samples, theirs, strict=True))
    gaps = [ours - other for tokens in pairs for ours, other in tokens]
    return fmean(gaps) if gaps else None
