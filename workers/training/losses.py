"""Losses, token by token. Each is proportional to its weight, so a token of weight 0 needs no backward pass."""

from collections.abc import Callable

import torch

Loss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Log-probabilities, weights and the log-probabilities at sampling time, to a loss for each token."""


def cross_entropy(logprobs: torch.Tensor, weights: torch.Tensor, sampled_logprobs: torch.Tensor) -> torch.Tensor:
    return -weights * logprobs


def clipped_policy_loss(
    logprobs: torch.Tensor,
    advantages: torch.Tensor,
    sampled_logprobs: torch.Tensor,
    low: float = 0.2,
    high: float = 0.2,
) -> torch.Tensor:
    ratio = (logprobs - sampled_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)
