"""The losses of DPO (Rafailov et al., 2023) and KTO (Ethayarajh et al., 2024), as terms for the learner.

A reply's implicit reward is beta times its log-probability, less that under the starting model.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import logsigmoid

from workers.methods.dpo.rows import Judged, Row
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy
from workers.training.loss import Targets, Term
from workers.training.ranks import Ranks

# A smaller margin counts half. At the start every margin is zero, but for rounding.
_TIE = 1e-4


class _ByRow(NamedTuple):
    """Each has a value for each row and each of its samples."""

    logprobs: torch.Tensor
    ratios: torch.Tensor
    """The rise in log-probability since the start."""
    good: torch.Tensor


def dpo_terms(rows: Sequence[Row], beta: float, sft_weight: float = 0.0) -> list[Term]:
    return _terms(rows, functools.partial(_dpo_loss, beta=beta), sft_weight)


def kto_terms(
    rows: Sequence[Row], beta: float, kl: float, desirable: float, undesirable: float, sft_weight: float = 0.0
) -> list[Term]:
    return _terms(rows, functools.partial(_kto_loss, beta=beta, kl=kl, weights=(desirable, undesirable)), sft_weight)


def estimate_kl(policy: Policy, ranks: Ranks, mismatched: Sequence[Judged]) -> float:
    """KTO's reference point: how much likelier training has made replies to other prompts. Every rank calls it."""
    own = [logprobs.sum().item() for logprobs in logprobs_by_sample(policy, ranks.shard(mismatched))]
    drift = sum(ranks.all_gather(own)) - sum(sample.reference for sample in mismatched)
    return max(drift / len(mismatched), 0.0)


def _terms(rows: Sequence[Row], loss: Callable[[Targets, _ByRow], torch.Tensor], sft_weight: float) -> list[Term]:
    """A term's rows have equally many samples. There is one term, unless some replies render to several."""
    # SFT's loss is the mean over the good replies' tokens, and comes from the same pass.
    good_tokens = sum(len(sample.targets) for row in rows for sample in row if sample.good)
    imitation = sft_weight * len(rows) / max(good_tokens, 1)

    def of_rows(targets: Targets, size: int) -> torch.Tensor:
        samples: Any = targets.samples
        logprobs = targets.sums(targets.logprobs).view(-1, size)
        given = logprobs.new_tensor([(sample.reference, sample.good) for sample in samples]).view(-1, size, 2)
        by_row = _ByRow(logprobs, logprobs - given[..., 0], given[..., 1] > 0)
        return loss(targets, by_row) - imitation * (logprobs * by_row.good).sum(1)

    terms = []
    for size in sorted({len(row) for row in rows}):
        samples = [sample for row in rows if len(row) == size for sample in row]
        terms.append(Term(samples, functools.partial(of_rows, size=size), divisor=len(rows), together=size))
    return terms


def _dpo_loss(targets: Targets, by_row: _ByRow, beta: float) -> torch.Tensor:
    rewards = {}
    for side, own in (("chosen", by_row.good), ("rejected", ~by_row.good)):
        rewards[side] = beta * (by_row.ratios * own).sum(1)
        targets.record(f"rewards/{side}", rewards[side])
        targets.record(f"logps/{side}", (by_row.logprobs * own).sum(1))
    return -logsigmoid(_recorded_margins(targets, rewards["chosen"] - rewards["rejected"]))


def _kto_loss(targets: Targets, by_row: _ByRow, beta: float, kl: float, weights: tuple[float, float]) -> torch.Tensor:
    rewards, is_good = beta * by_row.ratios.sum(1), by_row.good[:, 0]
    for side, own in (("chosen", is_good), ("rejected", ~is_good)):
        targets.record(f"rewards/{side}", rewards[own])
        targets.record(f"logps/{side}", by_row.logprobs.sum(1)[own])
    margins = _recorded_margins(targets, torch.where(is_good, rewards - beta * kl, beta * kl - rewards))
    return torch.where(is_good, *weights) * torch.sigmoid(-margins)


def _recorded_margins(targets: Targets, margins: torch.Tensor) -> torch.Tensor:
    targets.record("rewards/margin", margins)
    targets.record("rewards/accuracy", torch.where(margins.abs() < _TIE, 0.5, (margins > 0).float()))
    return margins
