"""The losses of DPO (Rafailov et al., 2023) and KTO (Ethayarajh et al., 2024), as terms for the learner.

A reply's implicit reward is beta times its log-probability, less that under the starting model.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import logsigmoid

from workers.methods.dpo.rows import Judged, Row
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy
from workers.training.loss import Targets, Term
from workers.training.ranks import Ranks

# A smaller margin counts half. At the start every margin is zero, but for rounding.
_TIE = 1e-4


def dpo_terms(rows: Sequence[Row], beta: float) -> list[Term]:
    return _terms(rows, functools.partial(_dpo_loss, beta=beta))


def kto_terms(rows: Sequence[Row], beta: float, kl: float, desirable: float, undesirable: float) -> list[Term]:
    return _terms(rows, functools.partial(_kto_loss, beta=beta, kl=kl, weights=(desirable, undesirable)))


def estimate_kl(policy: Policy, ranks: Ranks, mismatched: Sequence[Judged]) -> float:
    """KTO's reference point: how much likelier training has made replies to other prompts. Every rank calls it."""
    own = [logprobs.sum().item() for logprobs in logprobs_by_sample(policy, ranks.shard(mismatched))]
    drift = sum(ranks.all_gather(own)) - sum(sample.reference for sample in mismatched)
    return max(drift / len(mismatched), 0.0)


def _terms(rows: Sequence[Row], loss: Callable[[Targets, int], torch.Tensor]) -> list[Term]:
    """A term's rows have equally many samples. There is one term, unless some replies render to several."""
    terms = []
    for size in sorted({len(row) for row in rows}):
        samples = [sample for row in rows if len(row) == size for sample in row]
        terms.append(Term(samples, functools.partial(loss, size=size), divisor=len(rows), together=size))  # type: ignore[call-arg]
    return terms


def _by_row(targets: Targets, size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each row and each of its samples: the log-probability, its rise since the start, and whether it is good."""
    samples: Any = targets.samples
    logprobs = targets.sums(targets.logprobs).view(-1, size)
    given = logprobs.new_tensor([(sample.reference, sample.good) for sample in samples]).view(-1, size, 2)
    return logprobs, logprobs - given[..., 0], given[..., 1] > 0


def _dpo_loss(targets: Targets, size: int, beta: float) -> torch.Tensor:
    logprobs, ratios, good = _by_row(targets, size)
    rewards = {}
    for side, own in (("chosen", good), ("rejected", ~good)):
        rewards[side] = beta * (ratios * own).sum(1)
        targets.record(f"rewards/{side}", rewards[side])
        targets.record(f"logps/{side}", (logprobs * own).sum(1))
    return -logsigmoid(_recorded_margins(targets, rewards["chosen"] - rewards["rejected"]))


def _kto_loss(targets: Targets, size: int, beta: float, kl: float, weights: tuple[float, float]) -> torch.Tensor:
    logprobs, ratios, good = _by_row(targets, size)
    rewards, is_good = beta * ratios.sum(1), good[:, 0]
    for side, own in (("chosen", is_good), ("rejected", ~is_good)):
        targets.record(f"rewards/{side}", rewards[own])
        targets.record(f"logps/{side}", logprobs.sum(1)[own])
    margins = _recorded_margins(targets, torch.where(is_good, rewards - beta * kl, beta * kl - rewards))
    return torch.where(is_good, *weights) * torch.sigmoid(-margins)


def _recorded_margins(targets: Targets, margins: torch.Tensor) -> torch.Tensor:
    targets.record("rewards/margin", margins)
    targets.record("rewards/accuracy", torch.where(margins.abs() < _TIE, 0.5, (margins > 0).float()))
    return margins
