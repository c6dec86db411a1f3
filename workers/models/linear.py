"""Linear layers for fp32 on x86 CPUs. They hold the same weights, and compute the same up to rounding.

torch multiplies in fp32 with MKL, which leaves AVX-512 unused on AMD's processors and is slow for few rows.
oneDNN, which torch also ships, has neither fault. Frozen weights may be held in bf16, and are widened as they are used.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora

from workers.models.gating import Recipe, recipe_of

# Up to this many rows it is faster to let oneDNN repack the rows than the weights.
_FEW_ROWS = 64
# So many rows or columns of a weight are widened at a time, and are still in the processor's cache when they are used.
_WIDENED_AT_ONCE = 2048
# torch and oneDNN each keep a kernel for the last 1,024 shapes, which takes over 1 GB when passes vary in size.
# A pass needs about 15. They read these at the first product.
for _variable in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "64")


def has_onednn() -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return on_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def use_onednn(model: torch.nn.Module) -> None:
    """Change the frozen layers of a model, and the plain LoRA layers around them, where this machine gains by it.

    Call it again after adding an adapter, which may also have made a layer trainable.
    """
    if not has_onednn():
        return
    for layer in model.modules():
        if type(layer) in (torch.nn.Linear, OneDnnLinear):
            layer.__class__ = OneDnnLinear if _is_frozen_on_cpu(layer) else torch.nn.Linear
        elif type(layer) is lora.Linear and _is_frozen_on_cpu(layer.base_layer) and _is_plain(layer):
            layer.__class__ = _OneDnnLora


class OneDnnLinear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.weight.requires_grad:  # LoRA's `target_parameters` puts a trained weight here during a pass.
            return super().forward(input)
        return _linear(input, self.weight, self.bias, None, None, 0.0)


class _OneDnnLora(lora.Linear):
    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        base = self.base_layer
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        return _linear(x, base.weight, base.bias, down, up, self.scaling["default"])


def product(rows_ni: torch.Tensor, weight_oi: torch.Tensor) -> torch.Tensor:
    """`rows_ni @ weight_oi.T` in fp32, with no gradient."""
    return _widened(_product, rows_ni, weight_oi)


def _widened(multiply: Callable[..., torch.Tensor], rows_ni: torch.Tensor, weight_oi: torch.Tensor) -> torch.Tensor:
    if weight_oi.dtype == torch.float32 or max(weight_oi.shape) <= _WIDENED_AT_ONCE:
        return multiply(rows_ni, weight_oi.float())
    outputs, inputs = weight_oi.shape
    rows_no = rows_ni.new_zeros(len(rows_ni), outputs)
    for at in range(0, max(outputs, inputs), _WIDENED_AT_ONCE):
        part = slice(at, at + _WIDENED_AT_ONCE)
        if outputs >= inputs:
            rows_no[:, part] = multiply(rows_ni, weight_oi[part].float())
        else:
            rows_no += multiply(rows_ni[:, part], weight_oi[:, part].float())
    return rows_no


def _product_of_few(rows_ni: torch.Tensor, weight_oi: torch.Tensor) -> torch.Tensor:
    # With gaps between the rows, as in a slice, oneDNN would take its reference kernel, hundreds of times slower.
    return _product(weight_oi, rows_ni.contiguous()).T.contiguous()


def _product(rows_ni: torch.Tensor, weight_oi: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(rows_ni, weight_oi, None, "none", [], "")
    return result


def _is_frozen_on_cpu(layer: Any) -> bool:
    return all(p.is_cpu and not p.requires_grad for p in layer.parameters())


def _is_plain(layer: Any) -> bool:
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
    few = len(rows_ni) <= _FEW_ROWS
    rows_no = _widened(_product_of_few if few else _product, rows_ni, weight_oi)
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
