"""Packs token sequences into micro-batches in which a shared prefix appears once."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

import torch

from workers.models import cpu
from workers.models.attention import additive_mask
from workers.models.devices import to_device

# A tree's attention mask is dense, so its memory grows with the square of this.
MAX_TREE_TOKENS = 4096
# On a GPU, launching the kernels of one more pass costs about as much as computing so many tokens.
_LAUNCH_COST_TOKENS = 2048
# A tree's mask rules out the flash kernel. The one that takes a mask skips nothing, and is about half as fast.
_MASKED_ATTENTION_COST = 4


class ModelInputs(TypedDict, total=False):
    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    position_ids: torch.Tensor
    blocks: list[cpu.AttentionBlock]


@dataclass
class Tree:
    """One row of a micro-batch: a prefix tree in depth-first order. With one sequence it is a plain row."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """For the index of each sequence in the tree, where in the row its tokens lie."""

    @property
    def branches(self) -> bool:
        return self.positions[-1] != len(self.tokens) - 1

    def add(self, index: int, sequence: Sequence[int], shared: int) -> None:
        """Add a sequence whose first `shared` tokens are those of the sequence that was added last."""
        trunk = next(reversed(self.paths.values()))[:shared] if shared else []
        self.paths[index] = [*trunk, *range(len(self.tokens), len(self.tokens) + len(sequence) - shared)]
        self.tokens += sequence[shared:]
        self.positions += range(shared, len(sequence))


@dataclass(frozen=True)
class MicroBatch:
    trees: list[Tree]

    @property
    def width(self) -> int:
        return max(len(tree.tokens) for tree in self.trees)

    @property
    def needs_mask(self) -> bool:
        return any(tree.branches for tree in self.trees)

    def paths(self) -> dict[int, list[int]]:
        """For the index of each sequence, where its tokens lie once the rows are flattened."""
        width = self.width
        return {
            index: [row * width + node for node in path]
            for row, tree in enumerate(self.trees)
            for index, path in tree.paths.items()
        }

    def inputs(self, device: torch.device, dtype: torch.dtype = torch.float32) -> ModelInputs:
        """The model's arguments. Padding is on the right, where no causal model looks, so plain rows need no mask."""
        inputs: ModelInputs = {"input_ids": self._padded([tree.tokens for tree in self.trees], device)}
        if not self.needs_mask:
            return inputs
        # In depth-first order, a token is seen from itself up to its last descendant.
        last_descendants = []
        for tree in self.trees:
            last = list(range(self.width))
            for path in tree.paths.values():
                for node in path:
                    last[node] = max(last[node], path[-1])
            last_descendants.append(last)
        nodes = torch.arange(self.width, device=device)
        last_bk = to_device(last_descendants, device)
        visible_bqk = (nodes[None, :] <= nodes[:, None]) & (nodes[:, None] <= last_bk[:, None, :])
        positions = self._padded([tree.positions for tree in self.trees], device)
        if blocks := cpu.attention_blocks(visible_bqk):
            return inputs | {"attention_mask": visible_bqk[:, None], "position_ids": positions, "blocks": blocks}
        return inputs | {"attention_mask": additive_mask(visible_bqk, dtype), "position_ids": positions}

    def _padded(self, rows: list[list[int]], device: torch.device) -> torch.Tensor:
        width = self.width
        return to_device([row + [0] * (width - len(row)) for row in rows], device)


def pack(
    sequences: Sequence[Sequence[int]], budget: int, hidden_size: int | None, on_cpu: bool = False
) -> list[MicroBatch]:
    """Micro-batches of at most `budget` tokens, padding included; a longer sequence gets one to itself.

    `hidden_size` is the model's, for weighing a larger tree against a new row. None packs plain rows.
    """
    trees = _grow_trees(sequences, budget, hidden_size, on_cpu)
    if on_cpu:
        return _batched(trees, min(budget, cpu.SATURATING_TOKENS), cpu.padding_costs_a_pass)
    choices = [trees, _grow_trees(sequences, 0, hidden_size, on_cpu)] if hidden_size else [trees]
    packings = [_batched(choice, budget, _padding_costs_a_gpu_pass) for choice in choices]
    return min(packings, key=lambda batches: sum(_gpu_cost(batch, hidden_size or 1) for batch in batches))


def _grow_trees(sequences: Sequence[Sequence[int]], budget: int, hidden_size: int | None, on_cpu: bool) -> list[Tree]:
    """With a budget of 0 no tree branches, but equal sequences are still one row."""
    order = sorted(range(len(sequences)), key=lambda index: list(sequences[index]))
    lengths = [len(sequences[index]) for index in order]
    pairs = itertools.pairwise([(), *(sequences[index] for index in order)])
    overlaps = [_shared_length(*pair) if hidden_size else 0 for pair in pairs]
    trees: list[Tree] = []
    for index, length, shared, limit in zip(order, lengths, overlaps, cpu.tree_limits(lengths, overlaps), strict=True):
        held = len(trees[-1].tokens) if trees else 0
        size = held + length - shared
        if on_cpu:
            gains = held <= limit
        else:
            grown, before, apart = (_row_cost(n, hidden_size or 1, masked=True) for n in (size, held, length))
            gains = grown <= before + apart
        if not (shared and (shared == length or (gains and size <= min(budget, MAX_TREE_TOKENS)))):
            trees.append(Tree())
            shared = 0
        trees[-1].add(index, sequences[index], shared)
    return trees


def _batched(trees: list[Tree], budget: int, starts_another: Callable[[int, int, int], bool]) -> list[MicroBatch]:
    """Group rows into micro-batches. `starts_another` is given the width so far, the next row's, and the free rows."""
    batches: list[list[Tree]] = []
    for done, tree in enumerate(sorted(trees, key=lambda tree: -len(tree.tokens))):
        width = len(batches[-1][0].tokens) if batches else 0
        rows = min(budget // width - len(batches[-1]), len(trees) - done) if batches else 0
        if rows > 0 and not starts_another(width, len(tree.tokens), rows):
            batches[-1].append(tree)
        else:
            batches.append([tree])
    return [MicroBatch(batch) for batch in batches]


def _padding_costs_a_gpu_pass(width: int, length: int, rows: int) -> bool:
    return (width - length) * rows > _LAUNCH_COST_TOKENS


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _gpu_cost(batch: MicroBatch, hidden_size: int) -> float:
    return _LAUNCH_COST_TOKENS + len(batch.trees) * _row_cost(batch.width, hidden_size, masked=batch.needs_mask)


def _row_cost(width: int, hidden_size: int, *, masked: bool) -> float:
    """In tokens' matrix products. Causal attention in a row of 6 times the hidden size costs as much as those."""
    return width * (1 + (_MASKED_ATTENTION_COST if masked else 1) * width / (6 * hidden_size))
