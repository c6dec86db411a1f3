"""Layers for x86 CPUs that take less time or memory than the libraries' own. Only the rounding differs."""

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora

from workers.models.adapters import is_plain_lora
from workers.models.cpu.matmul import has_few_rows, matmul

# The head's logits are never recomputed, so a chunk need only be large enough to keep the processor busy.
_HEAD_CHUNK_ROWS = 128

_Recomputation = tuple[Callable[..., torch.Tensor], tuple[torch.Tensor, ...]]
"""A function, and the tensors from which it computes an activation again in the backward pass."""


def fuse_layers(model: torch.nn.Module) -> None:
    """Run each frozen linear layer, with the plain LoRA around it, as one operation.

    Call it again after adding an adapter, which may also have made a layer trainable.
    """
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
        if self.disable_adapters or self.merged or self.lora_dropout["default"].training:
            return super().forward(x, *args, **kwargs)
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        return _linear(x, base.weight, base.bias, down, up, self.scaling["default"])


def _is_frozen_on_cpu(layer: Any) -> bool:
    return all(p.is_cpu and not p.requires_grad for p in layer.parameters())


def _linear(inputs: torch.Tensor, *weights: Any) -> torch.Tensor:
    rows_ni = inputs.reshape(-1, inputs.shape[-1])
    apply: Any = _Linear.apply
    if torch.is_grad_enabled():
        recomputation = getattr(inputs, "recomputation", (torch.Tensor.detach, (inputs,)))
        rows_no: torch.Tensor = apply(rows_ni, *weights, recomputation)
    else:
        rows_no = _forward(rows_ni, *weights)[0]
    return rows_no.view(*inputs.shape[:-1], -1)


def _forward(
    rows_ni: torch.Tensor, weight_oi: torch.Tensor, bias_o: Any, down_ri: Any, up_or: Any, scale: float
) -> tuple[torch.Tensor, Any]:
    few = has_few_rows(rows_ni)
    rows_no = matmul(rows_ni, weight_oi, few_rows=few)
    if bias_o is not None:
        rows_no += bias_o
    if down_ri is None:
        return rows_no, None
    low_nr = torch.nn.functional.linear(rows_ni, down_ri) if few else matmul(rows_ni, down_ri)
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
        recomputation: _Recomputation,
    ) -> torch.Tensor:
        rows_no, low_nr = _forward(rows_ni, weight_oi, bias_o, down_ri, up_or, scale)
        context.scale, (context.recompute, sources) = scale, recomputation
        context.save_for_backward(weight_oi, down_ri, up_or, low_nr, *(() if low_nr is None else sources))
        return rows_no

    @staticmethod
    def backward(context: Any, grad_no: torch.Tensor) -> Any:
        weight_oi, down_ri, up_or, low_nr, *sources = context.saved_tensors
        grad_no = grad_no.contiguous()
        grad_ni = matmul(grad_no, weight_oi.T)
        if low_nr is None:
            return grad_ni, None, None, None, None, None, None
        rows_ni = context.recompute(*sources).reshape(grad_ni.shape)
        grad_nr = matmul(grad_no, up_or.T).mul_(context.scale)
        grad_or = (low_nr.T * context.scale @ grad_no).T
        return grad_ni.addmm_(grad_nr, down_ri), None, None, grad_nr.T @ rows_ni, grad_or, None, None


def recompute_mlp_gates(model: Any) -> None:
    """Halve what a Llama-like MLP saves for the backward pass, without repeating a matrix product."""
    for layer in model.model.layers:
        layer.mlp.__class__ = _GatedMlp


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
        gated.recomputation = self._gated, sources  # A fused `down_proj` saves these in place of its input.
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


def head_logprobs(
    head: Any, states_nh: torch.Tensor, nodes_t: torch.Tensor, tokens_t: torch.Tensor, temperature: float
) -> torch.Tensor:
    """Of `tokens_t`, each predicted from its node's state. The gradient is found now, so that no logits are saved."""
    # Replies that share a prefix are predicted from the same node, whose logits are then computed once.
    distinct, rows_t = torch.unique(nodes_t, return_inverse=True)
    states_nh = states_nh[distinct] / temperature
    logprobs_t, means_ch = states_nh.new_zeros(len(tokens_t)), []
    with torch.no_grad():
        for number, states_ch in enumerate(torch.split(states_nh, _HEAD_CHUNK_ROWS)):
            inside = rows_t // _HEAD_CHUNK_ROWS == number
            logprobs_cv = head(states_ch)
            torch.log_softmax(logprobs_cv, -1, out=logprobs_cv)
            logprobs_t[inside] = logprobs_cv[rows_t[inside] % _HEAD_CHUNK_ROWS, tokens_t[inside]]
            if states_nh.requires_grad:
                means_ch.append(matmul(logprobs_cv.exp_(), head.weight.T))
            del logprobs_cv
    if not means_ch:
        return logprobs_t
    slopes_th: torch.Tensor = head.weight[tokens_t] - torch.cat(means_ch)[rows_t]
    return logprobs_t + ((states_nh - states_nh.detach()).index_select(0, rows_t) * slopes_th).sum(-1)
