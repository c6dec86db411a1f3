"""The built-in values of `rl.loss`. Each gives a loss for each token, and the update takes their mean."""

from typing import TYPE_CHECKING

from workers.methods.rl.algorithm import Tokens

if TYPE_CHECKING:  # `plan` reads these functions' parameters without it.
    from torch import Tensor


def dapo(tokens: Tokens, clip_low: float, clip_high: float) -> "Tensor":
    """The clipped policy loss, in which every token counts the same."""
    return _clipped(tokens, (tokens.logprobs - tokens.old_logprobs).exp(), clip_low, clip_high)


def grpo(tokens: Tokens, clip_low: float, clip_high: float) -> "Tensor":
    """Every episode counts the same, however long it is."""
    return dapo(tokens, clip_low, clip_high) * tokens.mean_length / tokens.lengths


def dr_grpo(tokens: Tokens, clip_low: float, clip_high: float, max_tokens: int) -> "Tensor":
    """An episode's sum is divided by a constant, so that no sampled length scales the gradient."""
    return dapo(tokens, clip_low, clip_high) * (tokens.mean_length / max_tokens)


def gspo(tokens: Tokens, clip_low: float, clip_high: float) -> "Tensor":
    """An episode has one ratio, the geometric mean of its tokens'."""
    fixed = tokens.logprobs.detach()
    # Each token carries its own gradient, or advantages that differ within an episode would be averaged away.
    ratio = (tokens.episode_mean(fixed - tokens.old_logprobs) + (tokens.logprobs - fixed)).exp()
    return _clipped(tokens, ratio, clip_low, clip_high) * tokens.mean_length / tokens.lengths


def cispo(tokens: Tokens, clip_high: float) -> "Tensor":
    """The capped ratio is only a weight, so a clipped token still has a gradient."""
    ratio = (tokens.logprobs.detach() - tokens.old_logprobs).exp()
    tokens.record("clipped", ratio > 1 + clip_high)
    return -ratio.clamp(max=1 + clip_high) * tokens.advantages * tokens.logprobs


def _clipped(tokens: Tokens, ratio: "Tensor", low: float, high: float) -> "Tensor":
    free, held = ratio * tokens.advantages, ratio.clamp(1 - low, 1 + high) * tokens.advantages
    tokens.record("clipped", held < free)
    return -free.minimum(held)
