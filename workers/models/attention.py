"""SDPA for the architectures that support prefix trees, which copies grouped keys only where it must."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from workers.models import cpu

NAME = "prefix_tree_sdpa"
_MASK_ALIGNMENT = 16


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
    if query_bhqd.is_cuda and query_bhqd.dtype != torch.bfloat16 and key_bgkd.shape[1] < heads:
        # Only the flash kernel takes shared keys, and neither fp32 nor a card without bf16 has it. torch would
        # fall back on keeping every score.
        keys, values = (repeat_kv(states, heads // states.shape[1]) for states in (key_bgkd, value_bgkd))
        output = scaled_dot_product_attention(query_bhqd, keys, values, mask, is_causal=mask is None, scale=scale)
        return output.transpose(1, 2), None
    return sdpa_attention_forward(module, query_bhqd, key_bgkd, value_bgkd, mask, **options)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
