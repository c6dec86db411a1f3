"""Frozen linear layers, and the LoRA around them, as one operation on x86 CPUs. Only the rounding differs."""

from typing import Any

import torch
from peft.tuners import lora

from workers.models.cpu.mlp import Recipe, recipe_of
from workers.models.cpu.products import are_few, on_x86, product, product_of_few


def fuse_layers(model: torch.nn.Module) -> None:
    """Change the frozen layers of a model, and the plain LoRA layers around them, where this machine gains by it.

    Call it again after adding an adapter, which may also have made a layer trainable.
    """
    if not on_x86():
        return
    for layer in model.modules():
        if type(layer) in (torch.nn.Linear, FusedLinear):
            layer.__class__ = FusedLinear if _is_frozen_on_cpu(layer) else torch.nn.Linear
        elif type(layer) is lora.Linear and _is_frozen_on_cpu(layer.base_layer) and is_plain_lora(layer):
            layer.__class__ = _FusedLora


class FusedLinear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.weight.requires_grad:  # LoRA's `target_parameters` puts a trained weight here during a pass.
            return super().forward(input)
        return _linear(input, self.weight, self.bias, None, None, 0.0)


class _FusedLora(lora.Linear):
    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        base = self.base_layer
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        return _linear(x, base.weight, base.bias, down, up, self.scaling["default"])


def _is_frozen_on_cpu(layer: Any) -> bool:
    return all(p.is_cpu and not p.requires_grad for p in layer.parameters())


def is_plain_lora(layer: Any) -> bool:
    return isinstance(layer.base_layer, torch.nn.Linear) and not (layer.lora_variant or any(layer.lora_bias.values()))


def _linear(inputs: torch.Tensor, *weights: Any) -> torch.Tensor:
    rows_ni = inputs.reshape(-1, inputs.shape[-1])
    apply: Any = _Linear.apply
    learning = torch.is_grad_enabled()
    rows_no: torch.Tensor = apply(rows_ni, *weights, recipe_of(inputs)) if learning else _forward(rows_ni, *weights)[0]
    return rows_no.view(*inputs.shape[:-1], -1)


def _forward(
    rows_ni: torch.Tensor, weight_oi: torch.Tensor, bias_o: Any, down_ri: Any, up_or: Any, scale: float
) -> tuple[torch.Tensor, Any]:
    few = are_few(rows_ni)
    rows_no = (product_of_few if few else product)(rows_ni, weight_oi)
    if bias_o is not None:
        rows_no += bias_o
    if down_ri is None:
        return rows_no, None
    low_nr = torch.nn.functional.linear(rows_ni, down_ri) if few else product(rows_ni, down_ri)
    return rows_no.addmm_(low_nr, up_or.T, alpha=scale), low_nr


class _Linear(torch.autograd.Function):
    """A frozen layer and its adapter as one operation, which adds the adapter's part in place."""

    @staticmethod
    def forward(
        context: Any,
        rows_ni: torch.Tensor,
        weight_oi: torch.Tensor,
        bias_o: Any,
        down_ri: Any,
        up_or: Any,
        scale: float,
        recipe: Recipe,
    ) -> torch.Tensor:
        rows_no, low_nr = _forward(rows_ni, weight_oi, bias_o, down_ri, up_or, scale)
        context.scale, (context.remake, sources) = scale, recipe
        context.save_for_backward(weight_oi, down_ri, up_or, low_nr, *(() if low_nr is None else sources))
        return rows_no

    @staticmethod
    def backward(context: Any, grad_no: torch.Tensor) -> Any:
        weight_oi, down_ri, up_or, low_nr, *sources = context.saved_tensors
        grad_no = grad_no.contiguous()
        grad_ni = product(grad_no, weight_oi.T)
        if low_nr is None:
            return grad_ni, None, None, None, None, None, None
        rows_ni = context.remake(*sources).reshape(grad_ni.shape)
        grad_nr = product(grad_no, up_or.T).mul_(context.scale)
        grad_or = (low_nr.T * context.scale @ grad_no).T
        return grad_ni.addmm_(grad_nr, down_ri), None, None, grad_nr.T @ rows_ni, grad_or, None, None
