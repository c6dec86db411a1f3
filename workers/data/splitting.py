"""Decides, from the index alone, which row goes to which split, and reports what became of every row."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from workers.data.index import ProblemStore, Rows
from workers.data.records import PLACES_SHOWN, SourceSummary

CARVED_SHARE = 0.1
CARVED_ROWS = 1000


class SourceReport(TypedDict):
    split: str
    source: str
    revision: str | None
    weight: float | None
    rows_read: int
    rows_kept: int
    dropped: Counter[str]


class CorpusReport(TypedDict):
    """The result of the corpus stage."""

    rows_read: int
    rows_kept: int
    rows_dropped: int
    dropped: Counter[str]
    dropped_at: dict[str, list[str]]
    splits: dict[str, int]
    carved: list[str]
    has_answers: bool
    conflicting_prompts: int
    sources: list[SourceReport]
    disjoint: NotRequired[bool]


@dataclass
class Partition:
    splits: dict[str, Rows] = field(default_factory=dict)
    dropped: dict[str, list[Rows]] = field(default_factory=dict)
    carved: list[str] = field(default_factory=list)
    """The held-out splits that were taken from the training rows."""

    def without(self, rows: Rows, unwanted: NDArray[np.bool_], reason: str) -> Rows:
        if unwanted.any():
            self.dropped.setdefault(reason, []).append(rows[unwanted])
        return rows[~unwanted]

    def first(self, rows: Rows, count: int | None, reason: str) -> Rows:
        return rows if count is None else self.without(rows, np.arange(len(rows)) >= count, reason)


def split_rows(
    index: Rows,
    sources: Sequence[SourceSummary],
    sizes: Mapping[str, int | None],
    disjoint: bool = False,
    preferences: bool = False,
) -> Partition:
    """Every row ends in a split or is dropped for one reason. Rows that share a prompt stay on one side."""
    partition = Partition()
    given = {}
    for split in dict.fromkeys(source["split"] for source in sources):
        rows = index[np.isin(index["source"], [i for i, source in enumerate(sources) if source["split"] == split])]
        rows = partition.without(rows, _repeats(rows["content"]), "duplicate")
        given[split] = rows[np.lexsort((rows["content"], rows["prompt"]))]

    def keep_apart(split: str, other: str, reason: str) -> None:
        if split in given and other in given:
            given[split] = partition.without(given[split], _matching(given[split], given[other]), reason)

    # Matching comes before any cut to size, so that a larger size later finds the whole test set unseen.
    for split in [name for name in given if name not in ("train", "validation")]:
        keep_apart("train", split, "matches_test")
    keep_apart("train", "validation", "matches_validation")
    keep_apart("validation", "test", "matches_test")

    given = {split: _interleaved(rows, sources, partition) for split, rows in given.items()}
    has_training_source = "train" in given
    train = given.pop("train", index[:0])
    for split, rows in given.items():
        partition.splits[split] = partition.first(rows, sizes.get(split, sizes["test"]), "beyond_size")
    share = max(1, int(np.count_nonzero(~train["sft_only"]) * CARVED_SHARE))
    for split in ("test", "validation"):
        if split not in given and not has_training_source:
            partition.splits[split] = train
        elif split not in given:
            wanted = min(share, sizes[split] or CARVED_ROWS)
            playable = ~train["sft_only"]
            held = np.isin(train["prompt"], train["prompt"][playable][:wanted]) & playable
            if preferences:  # A few rows may all have one label, and so compare nothing.
                firsts = [train["prompt"][train[side]][:1] for side in ("demonstrated", "rejected")]
                held |= np.isin(train["prompt"], np.concatenate(firsts))
            partition.splits[split] = partition.first(train[held], sizes[split], "beyond_size")
            partition.carved.append(split)
            train = partition.without(train[~held], _matching(train[~held], train[held]), f"matches_{split}")

    # SFT takes only good replies, so the rows that it leaves would be mostly bad ones.
    mixes_labels = preferences and bool((train["rejected"] & ~train["demonstrated"]).any())
    sft, rl = (_disjoint if disjoint else _overlapping)(train, sizes, partition, mixes_labels)
    partition.splits = {"sft": sft, "rl": rl, **partition.splits}
    return partition


def _overlapping(
    train: Rows, sizes: Mapping[str, int | None], partition: Partition, mixes_labels: bool
) -> tuple[Rows, Rows]:
    sft = np.flatnonzero(train["demonstrated"])[: sizes["sft"]]
    unseen = np.ones(len(train), dtype=bool)
    unseen[sft] = False
    # RL learns most from prompts whose replies SFT has not memorised, so those come first.
    rl = np.arange(len(train)) if mixes_labels else np.concatenate([np.flatnonzero(unseen), sft])
    rl = rl[train["prompted"][rl]][: sizes["rl"]]
    unseen[rl] = False
    partition.without(train, unseen, "beyond_size")
    return train[sft], train[rl]


def _disjoint(
    train: Rows, sizes: Mapping[str, int | None], partition: Partition, mixes_labels: bool
) -> tuple[Rows, Rows]:
    """Where the rows are too few for both, RL keeps half, or its size if that is less."""
    prompts = int(train["prompted"].sum())
    room = len(train) - min(prompts - prompts // 2, sizes["rl"] or prompts)
    # Plain text serves only SFT. Rows without a demonstration come last: the model can write its own for them.
    chosen = np.lexsort((train["prompted"], ~train["demonstrated"]))[:room][: sizes["sft"]]
    if mixes_labels:
        chosen = np.flatnonzero(train["demonstrated"][:room])[: sizes["sft"]]
    sft, rest = train[chosen], np.delete(train, chosen)
    rest = partition.without(rest, _matching(rest, sft), "matches_sft")
    rest = partition.without(rest, ~rest["prompted"], "beyond_size")
    return sft, partition.first(rest, sizes["rl"], "beyond_size")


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


def _interleaved(rows: Rows, sources: Sequence[SourceSummary], partition: Partition) -> Rows:
    """Interleaves the sources so that every prefix has the weights' proportions, and ends when one runs out."""
    present = np.unique(rows["source"])
    if all(sources[source]["weight"] is None for source in present):
        return rows
    turn = np.empty(len(rows))
    end = np.inf
    for source in present:
        own, weight = rows["source"] == source, sources[source]["weight"] or 1.0
        turn[own] = (np.arange(own.sum()) + 0.5) / weight
        end = min(end, own.sum() / weight)
    order = np.argsort(turn, kind="stable")
    return partition.without(rows[order], turn[order] > end, "beyond_weight")


def corpus_report(partition: Partition, sources: Sequence[SourceSummary], store: ProblemStore) -> CorpusReport:
    dropped = [Counter(source["dropped"]) for source in sources]
    places: dict[str, list[str]] = {}
    for source in sources:
        for reason, found in source["dropped_at"].items():
            places.setdefault(reason, []).extend(found)
    for reason, parts in partition.dropped.items():
        rows = np.concatenate(parts)
        for source_index, count in zip(*np.unique(rows["source"], return_counts=True), strict=True):
            dropped[source_index][reason] += int(count)
        places[reason] = [problem.id for problem in store.read(rows[:PLACES_SHOWN])]

    entries = []
    for source, counts in zip(sources, dropped, strict=True):
        read = source["rows"] + sum(source["dropped"].values())
        entries.append(
            SourceReport(
                split=source["split"],
                source=source["source"],
                revision=source["revision"],
                weight=source["weight"],
                rows_read=read,
                rows_kept=read - counts.total(),
                dropped=counts,
            )
        )
    total = sum(dropped, Counter())
    kept = np.concatenate(list(partition.splits.values()))
    return {
        "rows_read": sum(entry["rows_read"] for entry in entries),
        "rows_kept": sum(entry["rows_kept"] for entry in entries),
        "rows_dropped": total.total(),
        "dropped": total,
        "dropped_at": {reason: found[:PLACES_SHOWN] for reason, found in places.items()},
        "splits": {split: len(rows) for split, rows in partition.splits.items()},
        "carved": partition.carved,
        "has_answers": bool(kept["answer"].any()),
        "conflicting_prompts": conflicting_prompts(kept),
        "sources": entries,
    }


def describe(report: CorpusReport) -> str:
    lines = [f"{report['rows_read']:,} rows read, {report['rows_kept']:,} kept"]
    for reason, count in report["dropped"].items():
        lines.append(f"  {count:,} left out as {reason}, such as {report['dropped_at'][reason][0]}")
    if report["conflicting_prompts"]:
        lines.append(f"  {report['conflicting_prompts']:,} prompts have more than one answer, and keep them all")
    for split, count in report["splits"].items():
        lines.append(f"{split}: {count:,} rows" + (", carved out of the training rows" * (split in report["carved"])))
    if report.get("disjoint"):
        lines.append("sft and rl share no prompt. Where rows are short, rl keeps half, or rl_rows if that is less")
    return "\n".join(lines)
