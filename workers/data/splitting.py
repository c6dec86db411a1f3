"""Decides which row goes to which split. It works on the index alone and reads no file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from workers.data.index import Rows

CARVED_SHARE = 0.1
CARVED_ROWS = 1000


@dataclass(frozen=True)
class Origin:
    split: str
    weight: float | None


@dataclass
class Division:
    splits: dict[str, Rows] = field(default_factory=dict)
    dropped: dict[str, list[Rows]] = field(default_factory=dict)
    carved: list[str] = field(default_factory=list)

    def without(self, rows: Rows, unwanted: NDArray[np.bool_], reason: str) -> Rows:
        if unwanted.any():
            self.dropped.setdefault(reason, []).append(rows[unwanted])
        return rows[~unwanted]

    def first(self, rows: Rows, count: int | None, reason: str) -> Rows:
        return rows if count is None else self.without(rows, np.arange(len(rows)) >= count, reason)


def divide(index: Rows, origins: Sequence[Origin], sizes: Mapping[str, int | None], disjoint: bool = False) -> Division:
    """Every row ends in a split or is dropped for one reason. Rows that share a prompt stay on one side."""
    division = Division()
    given = {}
    for split in dict.fromkeys(origin.split for origin in origins):
        rows = index[np.isin(index["source"], [i for i, origin in enumerate(origins) if origin.split == split])]
        rows = division.without(rows, _repeats(rows["content"]), "duplicate")
        given[split] = rows[np.lexsort((rows["content"], rows["prompt"]))]

    def keep_apart(split: str, other: str, reason: str) -> None:
        if split in given and other in given:
            given[split] = division.without(given[split], _matching(given[split], given[other]), reason)

    # Matching comes before any cut to size, so that a larger size later finds the whole test set unseen.
    for split in [name for name in given if name not in ("train", "validation")]:
        keep_apart("train", split, "matches_test")
    keep_apart("train", "validation", "matches_validation")
    keep_apart("validation", "test", "matches_test")

    given = {split: _mixed(rows, origins, division) for split, rows in given.items()}
    train = given.pop("train")
    for split, rows in given.items():
        division.splits[split] = division.first(rows, sizes.get(split, sizes["test"]), "beyond_size")
    share = max(1, int(len(train) * CARVED_SHARE))
    for split in ("test", "validation"):
        if split not in given:
            wanted = min(share, sizes[split] or CARVED_ROWS)
            held = np.isin(train["prompt"], train["prompt"][:wanted])
            division.splits[split] = division.first(train[held], sizes[split], "beyond_size")
            division.carved.append(split)
            train = division.without(train[~held], _matching(train[~held], train[held]), f"matches_{split}")

    sft, rl = (_apart if disjoint else _overlapping)(train, sizes, division)
    division.splits = {"sft": sft, "rl": rl, **division.splits}
    return division


def _overlapping(train: Rows, sizes: Mapping[str, int | None], division: Division) -> tuple[Rows, Rows]:
    sft = np.flatnonzero(train["demonstrated"])[: sizes["sft"]]
    unseen = np.ones(len(train), dtype=bool)
    unseen[sft] = False
    # RL learns most from prompts whose replies SFT has not memorised, so those come first.
    rl = np.concatenate([np.flatnonzero(unseen), sft])[: sizes["rl"]]
    unseen[rl] = False
    division.without(train, unseen, "beyond_size")
    return train[sft], train[rl]


def _apart(train: Rows, sizes: Mapping[str, int | None], division: Division) -> tuple[Rows, Rows]:
    """Where the rows are too few for both, RL keeps half, or its size if that is less."""
    room = max(len(train) // 2, len(train) - (sizes["rl"] or len(train)))
    # Rows without a demonstration come last. The model can write its own for them.
    chosen = np.argsort(~train["demonstrated"], kind="stable")[:room][: sizes["sft"]]
    sft, rest = train[chosen], np.delete(train, chosen)
    rest = division.without(rest, _matching(rest, sft), "matches_sft")
    return sft, division.first(rest, sizes["rl"], "beyond_size")


def conflicting_prompts(rows: Rows) -> int:
    """How many prompts have more than one answer."""
    rows = rows[np.lexsort((rows["answer"], rows["prompt"]))]
    differs = (rows["prompt"][1:] == rows["prompt"][:-1]) & (rows["answer"][1:] != rows["answer"][:-1])
    return len(np.unique(rows["prompt"][1:][differs]))


def _matching(rows: Rows, held: Rows) -> NDArray[np.bool_]:
    """A system message that only one side has does not hide a match. Two that differ do: they may hold the problem."""
    return np.isin(rows["prompt"], np.union1d(held["prompt"], held["bare"])) | np.isin(rows["bare"], held["prompt"])


def _repeats(values: NDArray[np.uint64]) -> NDArray[np.bool_]:
    repeated = np.ones(len(values), dtype=bool)
    repeated[np.unique(values, return_index=True)[1]] = False
    return repeated


def _mixed(rows: Rows, origins: Sequence[Origin], division: Division) -> Rows:
    """Interleaves the sources so that every prefix has the weights' proportions, and ends when one runs out."""
    sources = np.unique(rows["source"])
    if all(origins[source].weight is None for source in sources):
        return rows
    turn = np.empty(len(rows))
    end = np.inf
    for source in sources:
        own, weight = rows["source"] == source, origins[source].weight or 1.0
        turn[own] = (np.arange(own.sum()) + 0.5) / weight
        end = min(end, own.sum() / weight)
    order = np.argsort(turn, kind="stable")
    return division.without(rows[order], turn[order] > end, "beyond_weight")
