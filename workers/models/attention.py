"""Attention that reads only the keys that it needs, for the architectures that take prefix trees."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "sparing_sdpa"
_BLOCK_QUERIES = 128
_MASK_ALIGNMENT = 16

Block = tuple[torch.Tensor, torch.Tensor]
"""For some consecutive queries: the keys that any of them sees, and the additive mask over those."""


def blocks_of(sees_bqk: torch.Tensor) -> list[Block]:
    """A token of a tree sees only its own branch, so most of the tree's mask need not be computed."""
    blocks = []
    for part_bqk in sees_bqk.split(_BLOCK_QUERIES, 1):  # type: ignore[no-untyped-call]
        seen_k = part_bqk.flatten(0, 1).any(0).nonzero()[:, 0]
        blocks.append((seen_k, torch.where(part_bqk[:, None, :, seen_k], 0.0, -torch.inf)))
    return blocks


def additive_mask(sees_bqk: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the form that the kernels take. Given any other, each layer would convert and align a copy of its own."""
    rows, queries, keys = sees_bqk.shape
    aligned = sees_bqk.new_full((rows, 1, queries, keys + -keys % _MASK_ALIGNMENT), -torch.inf, dtype=dtype)
    return aligned[..., :keys].masked_fill_(sees_bqk[:, None], 0.0)


def _attend(
    module: torch.nn.Module,
    query_bhqd: torch.Tensor,
    key_bgkd: torch.Tensor,
    value_bgkd: torch.Tensor,
    mask: torch.Tensor | None,
    blocks: list[Block] | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    rows, heads, queries, size = query_bhqd.shape
    scale = options["scaling"]
    if queries == 1:
        # Heads that share keys become the queries of one head. With a mask, the keys would be copied for each.
        grouped = query_bhqd.reshape(rows, key_bgkd.shape[1], -1, size)
        output = scaled_dot_product_attention(grouped, key_bgkd, value_bgkd, mask, scale=scale)
        return output.reshape(rows, 1, heads, size), None
    if blocks is None:
        if query_bhqd.is_cuda and query_bhqd.dtype != torch.bfloat16 and key_bgkd.shape[1] < heads:
            # Only the flash kernel takes shared keys, and neither fp32 nor a card without bf16 has it. torch would
            # fall back on keeping every score.
            keys, values = (repeat_kv(states, heads // states.shape[1]) for states in (key_bgkd, value_bgkd))
            output = scaled_dot_product_attention(query_bhqd, keys, values, mask, is_causal=mask is None, scale=scale)
            return output.transpose(1, 2), None
        return sdpa_attention_forward(module, query_bhqd, key_bgkd, value_bgkd, mask, **options)
    outputs = []
    for part, (seen_k, bias) in zip(torch.split(query_bhqd, _BLOCK_QUERIES, 2), blocks, strict=True):
        keys, values = key_bgkd.index_select(2, seen_k), value_bgkd.index_select(2, seen_k)
        outputs.append(scaled_dot_product_attention(part, keys, values, bias, scale=scale, enable_gqa=True))
    return torch.cat([output.transpose(1, 2) for output in outputs], 1), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
