"""A gated MLP that keeps half of what the usual one does for the backward pass. It repeats no matrix product."""

from collections.abc import Callable
from typing import Any

import torch

Recipe = tuple[Callable[..., torch.Tensor], tuple[torch.Tensor, ...]]
"""A function, and the tensors from which it makes an activation."""


def keep_fewer_activations(model: Any) -> None:
    """For the decoder layers of Llama and its likes."""
    for layer in model.model.layers:
        layer.mlp.__class__ = _GatedMlp


def recipe_of(activation: torch.Tensor) -> Recipe:
    """What a layer that needs its input in the backward pass should keep in its place."""
    return getattr(activation, "recipe", None) or (torch.Tensor.detach, (activation,))


class _GatedMlp(torch.nn.Module):
    act_fn: Any
    gate_proj: Any
    up_proj: Any
    down_proj: Any

    def forward(self, states: torch.Tensor) -> Any:
        sources = self.gate_proj(states), self.up_proj(states)
        if not torch.is_grad_enabled():
            return self.down_proj(self._gated(*sources))
        apply: Any = _Recomputed.apply
        gated = apply(self._gated, *sources)
        gated.recipe = self._gated, sources
        return self.down_proj(gated)

    def _gated(self, gate: torch.Tensor, up: torch.Tensor) -> Any:
        return self.act_fn(gate) * up


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, compute: Callable[..., torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        context.compute = compute
        context.save_for_backward(*sources)
        return compute(*sources)

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> Any:
        sources = [kept.detach().requires_grad_() for kept in context.saved_tensors]
        with torch.enable_grad():
            return None, *torch.autograd.grad(context.compute(*sources), sources, grad)
