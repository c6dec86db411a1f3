"""What every reader yields, and how rows that are left out are counted."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, NotRequired, TypedDict

MAX_ROW_CHARACTERS = 8_000_000
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
PLACES_SHOWN = 5

Row = dict[str, Any]
"""A row of the user's data, with whatever columns it has."""


class AsTyped(NamedTuple):
    """A table's row with the header's own spelling, and with the cells that have no name or share one."""

    titles: list[str]
    cells: list[str]


class TableRow(dict[str, Any]):
    """A `Row` that can also be written out again as it came."""

    def __init__(self, names: list[str], cells: list[str], typed: AsTyped) -> None:
        super().__init__((name, cell) for name, cell in zip(names, cells, strict=False) if name)
        self.typed = typed


class UnusableRow(Exception):
    """A row that cannot become a problem. A broken one stops the stage; one that is merely empty is counted."""

    def __init__(self, reason: str, cause: str | None = None, typed: AsTyped | None = None) -> None:
        super().__init__(cause or reason)
        self.reason = reason
        self.broken = cause is not None
        self.typed = typed
        """None where it has no place among the file's rows, as a title has not."""


class Record(NamedTuple):
    place: str
    """Such as 'train.csv, line 12'."""
    row: Row | UnusableRow
    padded: bool = False
    """Whether it comes from Arrow, which gives each object the keys of all the others, as nulls."""


@dataclass
class DroppedRows:
    counts: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=dict)
    """The first few of each reason."""

    def add(self, reason: str, place: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= PLACES_SHOWN:
            self.places.setdefault(reason, []).append(place)


class Marks(TypedDict, total=False):
    """What `bootstrap` stores beside a problem, for the corpus alone."""

    identity: str
    """Tells apart problems of one prompt, whose environment holds the rest."""
    sft_only: bool
    """No episode can start from it, so it is neither held out nor given to RL."""


class Layout(TypedDict):
    rows: int
    columns: dict[str, str]
    """Where the prompt, the answer, the demonstration and any other part came from."""


class SourceSummary(TypedDict):
    """An entry of `sources` in the result of the bootstrap stage."""

    split: str
    source: str
    revision: str | None
    weight: float | None
    file: str
    rows: int
    dropped: dict[str, int]
    dropped_at: dict[str, list[str]]
    layouts: NotRequired[list[Layout]]
    unused_columns: NotRequired[list[str]]
    notes: NotRequired[list[str]]


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """'Customer Message ' and 'customer_message' are one column."""
    return re.sub(r"[\s_-]+", "_", column.strip().strip("\ufeff")).casefold()
