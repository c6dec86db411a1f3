"""SDPA that takes prefix trees, copies grouped keys only where it must, and needs no mask for a long sequence."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from workers.models import cpu

NAME = "prefix_tree_sdpa"
_MASK_ALIGNMENT = 16
# A sliding window's mask grows with the square of the length, so a longer sequence goes in blocks of this size.
_WINDOW_BLOCK = 2048


def additive_mask(visible_bqk: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The form of mask that the kernels take. Given a boolean one, each layer would convert and align a copy."""
    rows, queries, keys = visible_bqk.shape
    aligned = visible_bqk.new_full((rows, 1, queries, keys + -keys % _MASK_ALIGNMENT), -torch.inf, dtype=dtype)
    return aligned[..., :keys].masked_fill_(visible_bqk[:, None], 0.0)


def _attend(
    module: torch.nn.Module,
    query_bhqd: torch.Tensor,
    key_bgkd: torch.Tensor,
    value_bgkd: torch.Tensor,
    mask: torch.Tensor | None,
    blocks: list[cpu.AttentionBlock] | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    rows, heads, queries, size = query_bhqd.shape
    scale = options["scaling"]
    if queries == 1:
        # Heads that share keys become the queries of one head. With a mask, the keys would be copied for each.
        grouped = query_bhqd.reshape(rows, key_bgkd.shape[1], -1, size)
        output = scaled_dot_product_attention(grouped, key_bgkd, value_bgkd, mask, scale=scale)
        return output.reshape(rows, 1, heads, size), None
    if blocks is not None:
        return cpu.attend_in_blocks(query_bhqd, key_bgkd, value_bgkd, blocks, scale), None
    if mask is None and (window := options.get("sliding_window")) and queries > window:
        return _attend_in_window(query_bhqd, key_bgkd, value_bgkd, window, scale), None
    if query_bhqd.is_cuda and query_bhqd.dtype != torch.bfloat16 and key_bgkd.shape[1] < heads:
        # Only the flash kernel takes shared keys, and neither fp32 nor a card without bf16 has it. torch would
        # fall back on keeping every score.
        keys, values = (repeat_kv(states, heads // states.shape[1]) for states in (key_bgkd, value_bgkd))
        output = scaled_dot_product_attention(query_bhqd, keys, values, mask, is_causal=mask is None, scale=scale)
        return output.transpose(1, 2), None
    return sdpa_attention_forward(module, query_bhqd, key_bgkd, value_bgkd, mask, **options)


def _attend_in_window(
    query_bhqd: torch.Tensor, key_bgkd: torch.Tensor, value_bgkd: torch.Tensor, window: int, scale: float
) -> torch.Tensor:
    keys, values = (repeat_kv(states, query_bhqd.shape[1] // states.shape[1]) for states in (key_bgkd, value_bgkd))
    places = torch.arange(-window, _WINDOW_BLOCK, device=query_bhqd.device)
    behind_qk = places[window:, None] - places[None, :]
    mask = additive_mask(((behind_qk >= 0) & (behind_qk < window))[None], query_bhqd.dtype)
    outputs = []
    for number, part in enumerate(torch.split(query_bhqd, _WINDOW_BLOCK, 2)):
        start, size = number * _WINDOW_BLOCK, part.shape[2]
        earlier = min(window, start)
        seen, own_mask = slice(start - earlier, start + size), mask[:, :, :size, window - earlier : window + size]
        outputs.append(scaled_dot_product_attention(part, keys[:, :, seen], values[:, :, seen], own_mask, scale=scale))
    return torch.cat(outputs, 2).transpose(1, 2)


def _mask(**options: Any) -> torch.Tensor | None:
    is_plain = options.get("attention_mask") is None and options.get("allow_is_causal_skip")
    if is_plain and options.get("q_length") == options["kv_length"] > _WINDOW_BLOCK:
        return None
    return sdpa_mask(**options)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
