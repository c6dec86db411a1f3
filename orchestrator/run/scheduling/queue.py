"""The order in which ready stages get resources: trial after trial, but first whatever would hold up the end."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.run.scheduling.backlog import Outlook
from orchestrator.run.scheduling.placement import Demand, size_of

MOST_OVERTAKES = 8
"""A stage that this many smaller ones have overtaken goes first, whatever its turn."""
URGENT = -1
"""The turn that comes before every trial's."""


@dataclass(frozen=True)
class Shape:
    """Stages of one shape differ only in their rank."""

    demand: Demand
    leads_to: frozenset[str] = frozenset()
    """The services that it, or a stage that waits for it, uses."""


class _Entry(NamedTuple):
    """The least goes first."""

    turn: int
    minus_path: float
    minus_size: tuple[float, ...]
    position: int
    job: str
    seconds: float


class _Line:
    """The stages of one shape, in both orders."""

    def __init__(self) -> None:
        self.by_turn: list[_Entry] = []
        self.by_path: list[_Entry] = []
        """Each as it ranks once it is urgent."""
        self._entries: dict[str, _Entry] = {}

    def add(self, entry: _Entry) -> None:
        self._entries[entry.job] = entry
        insort(self.by_turn, entry)
        insort(self.by_path, entry._replace(turn=URGENT))

    def remove(self, job: str) -> None:
        entry = self._entries.pop(job)
        del self.by_turn[bisect_left(self.by_turn, entry)]
        del self.by_path[bisect_left(self.by_path, entry._replace(turn=URGENT))]

    def first(self, urgent_above: float) -> _Entry:
        longest = self.by_path[0]
        return longest if -longest.minus_path > urgent_above else self.by_turn[0]

    def ranked(self, urgent_above: float) -> list[_Entry]:
        return [entry._replace(turn=URGENT) if -entry.minus_path > urgent_above else entry for entry in self.by_turn]


class Queue:
    """One sorted line for each shape, so that a decision looks only at the first of each."""

    def __init__(self) -> None:
        self.outlook = Outlook()
        self._lines: dict[Shape, _Line] = {}
        self._shapes: dict[str, Shape] = {}
        self._overtaken: Counter[Shape] = Counter()

    def jobs(self) -> set[str]:
        return set(self._shapes)

    def demands(self) -> list[Demand]:
        return list(dict.fromkeys(shape.demand for shape in self._lines))

    def push(self, job: str, shape: Shape, *, turn: int, critical_path: float, position: int, seconds: float) -> None:
        minus_size = tuple(-amount for amount in size_of(shape.demand.resources))
        self._shapes[job] = shape
        self._lines.setdefault(shape, _Line()).add(_Entry(turn, -critical_path, minus_size, position, job, seconds))

    def discard(self, jobs: set[str]) -> None:
        for job in jobs:
            if shape := self._shapes.pop(job, None):
                (line := self._lines[shape]).remove(job)
                if not line.by_turn:
                    del self._lines[shape]

    def firsts(self, up: Collection[str]) -> list[tuple[str, Demand]]:
        """The first stage of each shape, in order. Work for a service that is `up` goes ahead, so that it can end."""
        limits = self._urgent_above()
        return self._sorted([(shape, line.first(limits[shape])) for shape, line in self._lines.items()], up)

    def in_order(self, up: Collection[str] = ()) -> list[tuple[str, Demand]]:
        limits = self._urgent_above()
        rows = [(shape, entry) for shape, line in self._lines.items() for entry in line.ranked(limits[shape])]
        return self._sorted(rows, up)

    def take(self, job: str) -> None:
        """It starts, and so overtakes the larger ones."""
        shape = self._shapes[job]
        self.discard({job})
        size = size_of(shape.demand.resources)
        self._overtaken.update(other for other in self._lines if size_of(other.demand.resources) > size)
        del self._overtaken[shape]

    def _urgent_above(self) -> dict[Shape, float]:
        """A stage would wait for the one whose turn it is. One without GPUs is not in the way of one with them."""
        next_up: dict[bool, _Entry] = {}
        for shape, line in self._lines.items():
            kind = shape.demand.wants_gpus
            next_up[kind] = min(line.by_turn[0], next_up.get(kind, line.by_turn[0]))
        rivals = ((shape, next_up[shape.demand.wants_gpus]) for shape in self._lines)
        return {s: self.outlook.urgent_above(s.demand.resources, rival.seconds, rival.turn) for s, rival in rivals}

    def _sorted(self, rows: list[tuple[Shape, _Entry]], up: Collection[str]) -> list[tuple[str, Demand]]:
        precedence = {s: (self._overtaken[s] < MOST_OVERTAKES, s.leads_to.isdisjoint(up)) for s in self._lines}
        rows.sort(key=lambda row: (precedence[row[0]], row[1]))
        return [(entry.job, shape.demand) for shape, entry in rows]
