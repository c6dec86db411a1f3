"""Packs token sequences into micro-batches in which a shared prefix appears once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from workers.models.attention import blocks_of

# A tree's attention mask is dense, so its memory grows with the square of this.
MAX_TREE_TOKENS = 4096
# A row that is narrower than this share of its micro-batch starts another, so that little is spent on padding.
_MIN_FILL = 0.75
# On a CPU a larger pass takes more memory and is no faster, unless this share of what it adds is computed already.
_ENOUGH_FOR_A_CPU = 512
_WORTH_SHARING = 0.25


@dataclass
class Tree:
    """One row of a micro-batch: a prefix tree in depth-first order. With one sequence it is a plain row."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """For the index of each sequence in the tree, where in the row its tokens lie."""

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

    def paths(self) -> dict[int, list[int]]:
        """For the index of each sequence, where its tokens lie once the rows are flattened."""
        width = self.width
        return {
            index: [row * width + node for node in path]
            for row, tree in enumerate(self.trees)
            for index, path in tree.paths.items()
        }

    def inputs(self, device: torch.device) -> dict[str, Any]:
        """The model's arguments. Padding is on the right, where no causal model looks, so plain rows need no mask."""
        inputs: dict[str, Any] = {"input_ids": self._padded([tree.tokens for tree in self.trees], device)}
        if all(tree.positions[-1] == len(tree.tokens) - 1 for tree in self.trees):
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
        last_bk = torch.tensor(last_descendants, device=device)
        sees_bqk = (nodes[None, :] <= nodes[:, None]) & (nodes[:, None] <= last_bk[:, None, :])
        positions = self._padded([tree.positions for tree in self.trees], device)
        if device.type == "cpu":  # On a GPU, a kernel for each block would cost more than it saves.
            inputs["blocks"] = blocks_of(sees_bqk)
        return inputs | {"attention_mask": sees_bqk[:, None], "position_ids": positions}

    def _padded(self, rows: list[list[int]], device: torch.device) -> torch.Tensor:
        width = self.width
        return torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device)


def pack(
    sequences: Sequence[Sequence[int]], budget: int, hidden_size: int | None, on_cpu: bool = False
) -> list[MicroBatch]:
    """Micro-batches of at most `budget` tokens, padding included; a longer sequence gets one to itself.

    `hidden_size` is the model's, for weighing a larger tree against a new row. None packs plain rows.
    """
    order = sorted(range(len(sequences)), key=lambda index: list(sequences[index]))
    lengths = [len(sequences[index]) for index in order]
    pairs = itertools.pairwise([(), *(sequences[index] for index in order)])
    overlaps = [_shared_length(*pair) if hidden_size else 0 for pair in pairs]
    trees: list[Tree] = []
    for index, length, shared, branch in zip(order, lengths, overlaps, _branch_sizes(lengths, overlaps), strict=True):
        held = len(trees[-1].tokens) if trees else 0
        size = held + length - shared
        if on_cpu:
            gains = shared >= _WORTH_SHARING * length or held + branch <= _ENOUGH_FOR_A_CPU
        else:
            gains = _repays_a_dense_mask(size, length, shared, hidden_size or 1)
        if not (shared and (shared == length or (gains and size <= min(budget, MAX_TREE_TOKENS)))):
            trees.append(Tree())
            shared = 0
        trees[-1].add(index, sequences[index], shared)

    batches: list[list[Tree]] = []
    budget = min(budget, _ENOUGH_FOR_A_CPU) if on_cpu else budget
    for tree in sorted(trees, key=lambda tree: -len(tree.tokens)):
        width = len(batches[-1][0].tokens) if batches else budget + 1
        if width <= budget and (len(batches[-1]) + 1) * width <= budget and len(tree.tokens) >= _MIN_FILL * width:
            batches[-1].append(tree)
        else:
            batches.append([tree])
    return [MicroBatch(batch) for batch in batches]


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _branch_sizes(lengths: list[int], overlaps: list[int]) -> list[int]:
    """The tokens that each sequence adds, with those of the sequences after it that are worth keeping with it."""
    sizes, following = [], 0
    for length, shared in zip(reversed(lengths), reversed(overlaps), strict=True):
        sizes.append(length - shared + following)
        following = sizes[-1] if shared >= _WORTH_SHARING * length else 0
    return sizes[::-1]


def _repays_a_dense_mask(size: int, length: int, shared: int, hidden_size: int) -> bool:
    # Attention over about this many tokens costs as much as a token's matrix products.
    even = 6 * hidden_size
    return (length - shared) * (1 + 2 * size / even) <= length * (1 + length / even)
