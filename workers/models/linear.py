"""Linear layers for fp32 on x86 CPUs. They hold the same weights, and compute the same up to rounding.

torch multiplies in fp32 with MKL, which leaves AVX-512 unused on AMD's processors and is slow for few rows.
oneDNN, which torch also ships, has neither fault.
"""

import os
from typing import Any

import torch
from peft.tuners import lora

# Up to this many rows it is faster to let oneDNN repack the rows than the weights.
_FEW_ROWS = 64
# torch and oneDNN each keep a kernel for the last 1,024 shapes, which takes over 1 GB when passes vary in size.
# A pass needs about 15. They read these at the first product.
for _variable in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "64")


def use_onednn(model: torch.nn.Module) -> None:
    """Change the frozen layers of a model, and the plain LoRA layers around them, where this machine gains by it.

    Call it again after adding an adapter, which may also have made a layer trainable.
    """
    on_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (on_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return
    for layer in model.modules():
        if type(layer) in (torch.nn.Linear, OneDnnLinear):
            layer.__class__ = OneDnnLinear if _is_frozen_on_cpu(layer) else torch.nn.Linear
        elif type(layer) is lora.Linear and _is_frozen_on_cpu(layer.base_layer) and _is_plain(layer):
            layer.__class__ = _OneDnnLora


class OneDnnLinear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.dtype == self.weight.dtype == torch.float32:
            return _linear(input, self.weight, self.bias, None, None, 0.0)
        return super().forward(input)


class _OneDnnLora(lora.Linear):
    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        base = self.base_layer
        if self.disable_adapters or self.merged or not x.dtype == base.weight.dtype == torch.float32:
            return super().forward(x, *args, **kwargs)
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        return _linear(x, base.weight, base.bias, down, up, self.scaling["default"])


def product(rows_ni: torch.Tensor, weight_oi: torch.Tensor) -> torch.Tensor:
    """`rows_ni @ weight_oi.T`, with no gradient."""
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(rows_ni, weight_oi, None, "none", [], "")
    return result


def _is_frozen_on_cpu(layer: Any) -> bool:
    return all(p.is_cpu and p.dtype == torch.float32 and not p.requires_grad for p in layer.parameters())


def _is_plain(layer: Any) -> bool:
    return isinstance(layer.base_layer, torch.nn.Linear) and not (layer.lora_variant or any(layer.lora_bias.values()))


def _linear(inputs: torch.Tensor, *weights: Any) -> torch.Tensor:
    rows_ni = inputs.reshape(-1, inputs.shape[-1])
    apply: Any = _Linear.apply
    rows_no: torch.Tensor = apply(rows_ni, *weights) if torch.is_grad_enabled() else _forward(rows_ni, *weights)[0]
    return rows_no.view(*inputs.shape[:-1], -1)


def _forward(
    rows_ni: torch.Tensor, weight_oi: torch.Tensor, bias_o: Any, down_ri: Any, up_or: Any, scale: float
) -> tuple[torch.Tensor, Any]:
    few = len(rows_ni) <= _FEW_ROWS
    rows_no = product(weight_oi, rows_ni).T.contiguous() if few else product(rows_ni, weight_oi)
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
    ) -> torch.Tensor:
        rows_no, low_nr = _forward(rows_ni, weight_oi, bias_o, down_ri, up_or, scale)
        context.scale = scale
        context.save_for_backward(None if low_nr is None else rows_ni, weight_oi, down_ri, up_or, low_nr)
        return rows_no

    @staticmethod
    def backward(context: Any, grad_no: torch.Tensor) -> Any:
        rows_ni, weight_oi, down_ri, up_or, low_nr = context.saved_tensors
        grad_no = grad_no.contiguous()
        grad_ni = product(grad_no, weight_oi.T)
        if low_nr is None:
            return grad_ni, None, None, None, None, None
        grad_nr = product(grad_no, up_or.T).mul_(context.scale)
        grad_or = (low_nr.T * context.scale @ grad_no).T
        return grad_ni.addmm_(grad_nr, down_ri), None, None, grad_nr.T @ rows_ni, grad_or, None
