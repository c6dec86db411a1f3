"""The stages that are ready to run, and the order in which they get resources."""

import heapq
from collections import Counter
from collections.abc import Iterator

from orchestrator.plan.resources import Resources
from orchestrator.run.placement import Placement, Room

MOST_OVERTAKES = 8
"""A stage that has watched this many smaller ones start goes first, however short its path."""
Rank = tuple[float, ...]


class Queue:
    """One heap for each shape of request, so that a decision costs the same however many stages wait."""

    def __init__(self) -> None:
        self._heaps: dict[Resources, list[tuple[Rank, str]]] = {}
        self._overtaken: Counter[Resources] = Counter()

    def shapes(self) -> list[Resources]:
        return list(self._heaps)

    def push(self, job: str, request: Resources, path_seconds: float, position: int) -> None:
        rank = (-path_seconds, *(-amount for amount in size_of(request)), position)
        heapq.heappush(self._heaps.setdefault(request, []), (rank, job))

    def discard(self, jobs: set[str]) -> None:
        heaps = {shape: sorted(item for item in heap if item[1] not in jobs) for shape, heap in self._heaps.items()}
        self._heaps = {shape: heap for shape, heap in heaps.items() if heap}

    def in_order(self) -> list[tuple[str, Resources]]:
        waiting = [(not self._overdue(shape), *item, shape) for shape, heap in self._heaps.items() for item in heap]
        return [(job, shape) for _, _, job, shape in sorted(waiting, key=lambda row: row[:2])]

    def dispatch(self, rooms: list[Room]) -> Iterator[tuple[str, Placement]]:
        """Take out, in order, all that fits without delaying a stage further up."""
        stuck: set[Resources] = set()
        while shapes := [shape for shape in self._heaps if shape not in stuck]:
            shape = min(shapes, key=lambda shape: (not self._overdue(shape), self._heaps[shape][0]))
            if fitting := [room for room in rooms if not room.lacking(shape)]:
                room = min(fitting, key=lambda room: room.fit_order(shape))
                gpus = room.choose_gpus(shape) or ()
                room.take(shape, gpus)
                yield self._pop(shape), Placement(room.machine.id, gpus)
                continue
            stuck.add(shape)
            if capable := [room for room in rooms if room.machine.could_run(shape)]:
                max(capable, key=lambda room: room.readiness(shape)).reserve(shape)

    def _pop(self, shape: Resources) -> str:
        _, job = heapq.heappop(self._heaps[shape])
        if not self._heaps[shape]:
            del self._heaps[shape]
        self._overtaken.update(other for other in self._heaps if size_of(other) > size_of(shape))
        del self._overtaken[shape]
        return job

    def _overdue(self, shape: Resources) -> bool:
        return self._overtaken[shape] >= MOST_OVERTAKES


def size_of(request: Resources) -> Rank:
    return request.gpus, request.cpus, request.memory, sum(amount for _, amount in request.custom)
