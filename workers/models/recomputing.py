"""Activations that are cheap to compute again are not kept for the backward pass. No matrix product is repeated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Recipe = tuple[Callable[..., torch.Tensor], tuple[torch.Tensor, ...]]
"""A function, and the tensors from which it makes an activation."""


def keep_fewer_activations(model: Any) -> None:
    """For the decoder layers of Llama and its likes."""
    for layer in model.model.layers:
        layer.mlp.__class__ = _GatedMlp
        layer.input_layernorm.__class__ = layer.post_attention_layernorm.__class__ = _RmsNorm


def recipe_of(activation: torch.Tensor) -> Recipe:
    """What a layer that needs its input in the backward pass should keep in its place."""
    return getattr(activation, "recipe", None) or (torch.Tensor.detach, (activation,))


class _GatedMlp(torch.nn.Module):
    act_fn: Any
    gate_proj: Any
    up_proj: Any
    down_proj: Any

    def forward(self, states: torch.Tensor) -> Any:
        return self.down_proj(_unkept(self._gated, self.gate_proj(states), self.up_proj(states)))

    def _gated(self, gate: torch.Tensor, up: torch.Tensor) -> Any:
        return self.act_fn(gate) * up


class _RmsNorm(torch.nn.Module):
    weight: torch.Tensor
    variance_epsilon: float

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return _unkept(partial(_normalised, epsilon=self.variance_epsilon), states, self.weight)


def _normalised(states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(states, weight.shape, weight, epsilon)


def _unkept(compute: Callable[..., torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return compute(*sources)
    apply: Any = _Recomputed.apply
    activation: torch.Tensor = apply(compute, *sources)
    vars(activation)["recipe"] = compute, sources
    return activation


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, compute: Callable[..., torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        context.compute = compute
        context.save_for_backward(*sources)
        return compute(*sources)

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> Any:
        wanted = context.needs_input_grad[1:]
        sources = [kept.detach().requires_grad_(want) for kept, want in zip(context.saved_tensors, wanted, strict=True)]
        with torch.enable_grad():
            context.compute(*sources).backward(grad)
        return None, *(source.grad for source in sources)
