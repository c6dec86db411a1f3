"""The order in which ready stages get resources."""

import heapq
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from orchestrator.run.scheduling.placement import Demand, size_of

MOST_OVERTAKES = 8
"""A stage that this many smaller ones have overtaken goes first, however short its critical path."""
_Rank = tuple[float, ...]


@dataclass(frozen=True)
class Shape:
    """Stages of one shape differ only in their rank."""

    demand: Demand
    leads_to: frozenset[str] = frozenset()
    """The services that it, or a stage that waits for it, uses."""


class Queue:
    """One heap for each shape, so that a decision costs the same however many stages wait."""

    def __init__(self) -> None:
        self._heaps: dict[Shape, list[tuple[_Rank, str]]] = {}
        self._overtaken: Counter[Shape] = Counter()

    def demands(self) -> list[Demand]:
        return list(dict.fromkeys(shape.demand for shape in self._heaps))

    def push(self, job: str, shape: Shape, critical_path: float, position: int) -> None:
        rank = (-critical_path, *(-amount for amount in size_of(shape.demand.resources)), position)
        heapq.heappush(self._heaps.setdefault(shape, []), (rank, job))

    def discard(self, jobs: set[str]) -> None:
        heaps = {shape: sorted(item for item in heap if item[1] not in jobs) for shape, heap in self._heaps.items()}
        self._heaps = {shape: heap for shape, heap in heaps.items() if heap}

    def shapes_in_order(self, up: Collection[str]) -> list[Shape]:
        """By their first stages. Work for a service that is `up` goes ahead, so that it can end."""
        return sorted(self._heaps, key=lambda shape: (self._precedence(shape, up), self._heaps[shape][0]))

    def in_order(self, up: Collection[str] = ()) -> list[tuple[str, Demand]]:
        precedence = {shape: self._precedence(shape, up) for shape in self._heaps}
        waiting = [(precedence[shape], *item, shape) for shape, heap in self._heaps.items() for item in heap]
        return [(job, shape.demand) for _, _, job, shape in sorted(waiting, key=lambda row: row[:2])]

    def pop(self, shape: Shape) -> str:
        _, job = heapq.heappop(self._heaps[shape])
        if not self._heaps[shape]:
            del self._heaps[shape]
        size = size_of(shape.demand.resources)
        self._overtaken.update(other for other in self._heaps if size_of(other.demand.resources) > size)
        del self._overtaken[shape]
        return job

    def _precedence(self, shape: Shape, up: Collection[str]) -> tuple[bool, bool]:
        return self._overtaken[shape] < MOST_OVERTAKES, shape.leads_to.isdisjoint(up)
