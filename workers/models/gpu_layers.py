"""Layers that launch fewer kernels, which is what bounds decoding on a GPU. Only the rounding differs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from torch.nn.functional import linear, rms_norm

from workers.models.adapters import is_plain_lora


def fuse_norms(model: torch.nn.Module) -> None:
    """Run a Llama-like model's RMSNorm as one kernel, not eight."""
    for layer in model.modules():
        if type(layer).__name__.endswith("RMSNorm"):
            layer.__class__ = _RmsNorm


def fuse_lora(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is lora.Linear and is_plain_lora(layer):
            layer.__class__ = _Lora


@contextmanager
def adapter_cast_once(model: torch.nn.Module) -> Iterator[None]:
    """Cast the adapter once for many passes, during which it must not change or need a gradient."""
    layers = [layer for layer in model.modules() if isinstance(layer, _Lora)]
    try:
        for layer in layers:
            layer.cast = layer.cast_weights()
        yield
    finally:
        for layer in layers:
            layer.cast = None


class _RmsNorm(torch.nn.Module):
    weight: torch.Tensor
    variance_epsilon: float

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return rms_norm(states, self.weight.shape, self.weight, self.variance_epsilon)


class _Lora(lora.Linear):
    """PEFT casts each input up to the adapter's fp32, and the output back. This casts the far smaller adapter down."""

    base_layer: Any
    lora_A: Any
    lora_B: Any
    cast: tuple[torch.Tensor, torch.Tensor] | None = None

    def cast_weights(self) -> tuple[torch.Tensor, torch.Tensor]:
        dtype = self.base_layer.weight.dtype
        return self.lora_A["default"].weight.to(dtype), self.lora_B["default"].weight.to(dtype).T

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.disable_adapters or self.merged or self.lora_dropout["default"].training:
            return super().forward(x, *args, **kwargs)
        down_ri, up_ro = self.cast or self.cast_weights()
        rows_ni = x.reshape(-1, x.shape[-1])
        rows_no = linear(rows_ni, self.base_layer.weight, self.base_layer.bias)
        rows_no.addmm_(linear(rows_ni, down_ri), up_ro, alpha=self.scaling["default"])
        return rows_no.view(*x.shape[:-1], -1)
