"""Finds the splits that a data file comes with: in a column of its own, or in the files beside it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from workers.data.formats import cell_text
from workers.data.records import Row, plain_name
from workers.data.settings import Source

_COLUMN = re.compile(r"(\w+_)?(split|set|subset|partition|fold)")
_TRAINING = ("train", "training")
_HELD_OUT = {"validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
_OTHER_VALUES = {"validation": ("development", "eval", "evaluation"), "test": ("testing", "holdout")}


@dataclass(frozen=True)
class SplitColumn:
    name: str
    counts: Counter[str]
    """How many rows have each value."""

    def values(self, split: str) -> list[str]:
        """Where no row is marked for training, those that are not held out are."""
        if split != "train":
            return [value for value in self.counts if value in (*_HELD_OUT[split], *_OTHER_VALUES[split])]
        held = [value for other in _HELD_OUT for value in self.values(other)]
        # In a column such as `subset`, "dev" alone may be a topic.
        rest = [value for value in self.counts if value not in held and self.name.endswith("split")]
        return [value for value in self.counts if value in _TRAINING] or rest

    def source(self, path: Path, split: str) -> Source:
        return Source(path=str(path), where={self.name: list(self.values(split))})


def split_column(first: Sequence[Row], rest: Iterable[Row]) -> SplitColumn | None:
    """One that marks some rows as held out, and not all. A sorted file has those only at its end, among the `rest`."""
    names = dict.fromkeys(plain_name(name) for row in first for name in row)
    columns = [SplitColumn(name, Counter()) for name in names if _COLUMN.fullmatch(name)]
    for rows in (first, rest) if columns else ():
        for row in rows:
            for column in columns:
                column.counts[cell_text(row, column.name)] += 1
    return next((each for each in columns if each.values("train") and any(map(each.values, _HELD_OUT))), None)


def held_out_candidates(path: Path, column: SplitColumn | None) -> Iterator[tuple[str, Source]]:
    """Each with its split. First the column's rows, then files that are named as this one is, but for `train`."""
    for split, words in _HELD_OUT.items():
        if column and column.values(split):
            yield split, column.source(path, split)
        for word in words if "train" in re.split(r"[^a-z]", plain_name(path.name)) else ():
            if (other := path.with_name(re.sub("(?i)train", word, path.name))).is_file():
                yield split, Source(path=str(other))
