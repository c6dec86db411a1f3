"""What every reader yields, and how rows that are left out are counted."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 8_000_000
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
PLACES_SHOWN = 5


class Unusable(Exception):
    """A row that cannot become a problem. A broken one stops the stage; one that is merely empty is counted."""

    def __init__(self, reason: str, cause: str | None = None) -> None:
        super().__init__(cause or reason)
        self.reason = reason
        self.broken = cause is not None


class Record(NamedTuple):
    place: str
    """Such as 'train.csv, line 12'."""
    row: dict[str, Any] | Unusable


@dataclass
class Dropped:
    counts: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=dict)
    """The first few of each reason."""

    def add(self, reason: str, place: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= PLACES_SHOWN:
            self.places.setdefault(reason, []).append(place)


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """'Customer Message ' and 'customer_message' are one column."""
    return re.sub(r"[\s_-]+", "_", column.strip().strip("\ufeff")).casefold()
