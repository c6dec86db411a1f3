"""How large a CPU's prefix trees and micro-batches are, and attention that skips most of a tree's mask."""

import torch
from torch.nn.functional import scaled_dot_product_attention

# A larger pass takes more memory and is no faster, unless this share of what it adds is computed already.
SATURATING_TOKENS = 512
_WORTH_SHARING = 0.25
# A row that is shorter than this share of its micro-batch starts another, to spend little on padding.
_MIN_FILL = 0.75
_BLOCK_QUERIES = 128

AttentionBlock = tuple[torch.Tensor, torch.Tensor]
"""For some consecutive queries: the keys that any of them sees, and the additive mask over those."""


def tree_limits(lengths: list[int], overlaps: list[int]) -> list[float]:
    """For each sequence, the largest tree that it should join. `overlaps` are with the sequence before."""
    limits, following = [], 0
    for length, shared in zip(reversed(lengths), reversed(overlaps), strict=True):
        branch = length - shared + following  # With the later sequences that will join it whatever the size.
        always_joins = shared >= _WORTH_SHARING * length
        limits.append(torch.inf if always_joins else SATURATING_TOKENS - branch)
        following = branch if always_joins else 0
    return limits[::-1]


def padding_costs_a_pass(width: int, length: int, rows: int) -> bool:
    return length < _MIN_FILL * width


def blocks_of(visible_bqk: torch.Tensor) -> list[AttentionBlock]:
    """A token of a tree sees only its own branch, so each block of queries needs only some of the keys."""
    blocks = []
    for part_bqk in torch.split(visible_bqk, _BLOCK_QUERIES, 1):
        seen_k = part_bqk.flatten(0, 1).any(0).nonzero()[:, 0]
        blocks.append((seen_k, torch.where(part_bqk[:, None, :, seen_k], 0.0, -torch.inf)))
    return blocks


def attend_in_blocks(
    query_bhqd: torch.Tensor,
    key_bgkd: torch.Tensor,
    value_bgkd: torch.Tensor,
    blocks: list[AttentionBlock],
    scale: float,
) -> torch.Tensor:
    outputs = []
    for part, (seen_k, bias) in zip(torch.split(query_bhqd, _BLOCK_QUERIES, 2), blocks, strict=True):
        keys, values = key_bgkd.index_select(2, seen_k), value_bgkd.index_select(2, seen_k)
        outputs.append(scaled_dot_product_attention(part, keys, values, bias, scale=scale, enable_gqa=True))
    return torch.cat([output.transpose(1, 2) for output in outputs], 1)
