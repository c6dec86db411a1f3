"""The order in which ready stages get resources, and which machine and GPUs each one gets."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from orchestrator.plan.resources import Resources, describe_amounts

MOST_OVERTAKES = 8
"""A stage that this many smaller ones have overtaken goes first, however short its critical path."""
_ROUNDING = 1e-6
Rank = tuple[float, ...]


@dataclass(frozen=True)
class Machine:
    """A node of Ray's. In this package `Node` is a stage in the graph."""

    id: str
    name: str
    amounts: dict[str, float]
    """Its resources, under Ray's names."""

    def could_run(self, request: Resources) -> bool:
        return all(self.amounts.get(name, 0) >= amount for name, amount in request.amounts().items())


@dataclass(frozen=True)
class Placement:
    machine: str
    gpus: tuple[int, ...]


class Capacity:
    """What is free on one machine. GPUs are counted one by one, since two halves on two cards are not a whole."""

    def __init__(self, machine: Machine, foreign_gpus: Collection[int]) -> None:
        self.machine = machine
        self._free = dict(machine.amounts)
        self._gpus = [0.0 if n in foreign_gpus else 1.0 for n in range(int(machine.amounts.get("GPU", 0)))]

    def lacking(self, request: Resources) -> list[str]:
        return [
            name
            for name, amount in request.amounts().items()
            if (self.choose_gpus(request) is None if name == "GPU" else self._free.get(name, 0) + _ROUNDING < amount)
        ]

    def choose_gpus(self, request: Resources) -> tuple[int, ...] | None:
        """The fullest cards that still fit, which keeps whole ones free."""
        count, share = _gpu_shape(request)
        fitting = sorted((free, n) for n, free in enumerate(self._gpus) if free + _ROUNDING >= share)
        return tuple(n for _, n in fitting[:count]) if len(fitting) >= count else None

    def take(self, request: Resources, gpus: Iterable[int]) -> None:
        for name, amount in request.amounts().items():
            self._free[name] = self._free.get(name, 0) - amount
        for n in gpus:
            self._gpus[n] -= _gpu_shape(request)[1]

    def reserve(self, request: Resources) -> None:
        """Keep smaller stages from taking what this one is waiting for, piece by piece, as it comes free."""
        emptiest_first = sorted(range(len(self._gpus)), key=lambda n: -self._gpus[n])
        self.take(request, emptiest_first[: _gpu_shape(request)[0]])

    def free_share(self, request: Resources) -> float:
        """The free share of whatever the request is shortest of."""
        return min((self._free.get(name, 0) / amount for name, amount in request.amounts().items()), default=1)

    def fit_order(self, request: Resources) -> tuple[float, float]:
        """GPU stages fill one node before the next, and others stay off nodes with free GPUs where they can."""
        return sum(self._gpus), -self.free_share(request)


def _place(request: Resources, capacities: list[Capacity]) -> Placement | None:
    """Takes the resources on the machine that fits best. None if no machine has them free."""
    if not (fitting := [capacity for capacity in capacities if not capacity.lacking(request)]):
        return None
    capacity = min(fitting, key=lambda capacity: capacity.fit_order(request))
    gpus = capacity.choose_gpus(request) or ()
    capacity.take(request, gpus)
    return Placement(capacity.machine.id, gpus)


def all_fit(requests: Iterable[Resources], machines: Sequence[Machine]) -> bool:
    """Whether idle machines could run all of them at once."""
    capacities = [Capacity(machine, ()) for machine in machines]
    return all(_place(request, capacities) for request in requests)


def why_impossible(request: Resources, machines: Sequence[Machine]) -> str | None:
    if any(machine.could_run(request) for machine in machines):
        return None
    wanted = request.amounts()
    most = {name: max((machine.amounts.get(name, 0) for machine in machines), default=0) for name in wanted}
    short = {name: most[name] for name in wanted if most[name] < wanted[name]}
    offer = "no node has all of that"
    if any(short.values()):
        offer = f"the most on any node is {describe_amounts({k: v for k, v in short.items() if v})}"
    elif short:
        offer = "no node has any " + ", ".join(name.replace("_type:", " ") for name in short)
    return f"it asks for {describe_amounts(wanted)}, but {offer}"


def _gpu_shape(request: Resources) -> tuple[int, float]:
    return (1, request.gpus) if 0 < request.gpus < 1 else (int(request.gpus), 1.0)


class Queue:
    """One heap for each shape of request, so that a decision costs the same however many stages wait."""

    def __init__(self) -> None:
        self._heaps: dict[Resources, list[tuple[Rank, str]]] = {}
        self._overtaken: Counter[Resources] = Counter()

    def shapes(self) -> list[Resources]:
        return list(self._heaps)

    def push(self, job: str, request: Resources, critical_path: float, position: int) -> None:
        rank = (-critical_path, *(-amount for amount in size_of(request)), position)
        heapq.heappush(self._heaps.setdefault(request, []), (rank, job))

    def discard(self, jobs: set[str]) -> None:
        heaps = {shape: sorted(item for item in heap if item[1] not in jobs) for shape, heap in self._heaps.items()}
        self._heaps = {shape: heap for shape, heap in heaps.items() if heap}

    def in_order(self) -> list[tuple[str, Resources]]:
        waiting = [(not self._overdue(shape), *item, shape) for shape, heap in self._heaps.items() for item in heap]
        return [(job, shape) for _, _, job, shape in sorted(waiting, key=lambda row: row[:2])]

    def dispatch(self, capacities: list[Capacity]) -> Iterator[tuple[str, Placement]]:
        """Take out, in order, every job that fits without delaying one ahead of it."""
        stuck: set[Resources] = set()
        while shapes := [shape for shape in self._heaps if shape not in stuck]:
            shape = min(shapes, key=lambda shape: (not self._overdue(shape), self._heaps[shape][0]))
            if placement := _place(shape, capacities):
                yield self._pop(shape), placement
                continue
            stuck.add(shape)
            if capable := [capacity for capacity in capacities if capacity.machine.could_run(shape)]:
                max(capable, key=lambda capacity: capacity.free_share(shape)).reserve(shape)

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
