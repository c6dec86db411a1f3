"""Which machines and GPUs a stage gets, together with the services that have to start for it."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from orchestrator.plan.resources import Resources, describe_amounts

_ROUNDING = 1e-6
_SHARE_STEPS = 10_000  # Ray counts no finer.


@dataclass(frozen=True)
class Machine:
    """A node of Ray's. In this package `Node` is a stage in the graph."""

    id: str
    name: str
    amounts: dict[str, float]
    """Its resources, under Ray's names."""
    card_bytes: tuple[int, ...] = ()
    """The size of each GPU. 0, or none, where it is not known."""
    most: float = math.inf
    """Of a type of node that an autoscaler can add: how many it may have."""

    def could_run(self, request: Resources) -> bool:
        if request.gpu_memory and all(self.share_of(card, request) > 1 for card in range(self.cards)):
            return False
        return all(self.amounts.get(name, 0) >= amount for name, amount in request.amounts().items())

    @property
    def cards(self) -> int:
        return int(self.amounts.get("GPU", 0))

    def size_of(self, card: int) -> int:
        return self.card_bytes[card] if card < len(self.card_bytes) else 0

    def share_of(self, card: int, request: Resources) -> float:
        """All of a card whose size is not known. Above 1 if the card is too small."""
        if not (request.gpu_memory and (size := self.size_of(card))):
            return min(request.gpus, 1)
        if request.gpu_memory > size:
            return math.inf
        return max(1, request.gpu_memory * _SHARE_STEPS // size) / _SHARE_STEPS


@dataclass(frozen=True)
class Placement:
    machine: str
    gpus: tuple[int, ...]
    share: float = 0
    """Of each of those GPUs."""
    others: tuple["Placement", ...] = ()
    """For a stage on several nodes, those of its parts after the first."""

    @property
    def parts(self) -> tuple["Placement", ...]:
        return self, *self.others


@dataclass(frozen=True)
class Service:
    id: str
    resources: Resources
    local: bool = False
    """Its users must run on its machine."""


@dataclass(frozen=True)
class Demand:
    """All that a stage needs in order to run."""

    resources: Resources
    services: tuple[Service, ...] = ()

    def requests(self) -> list[Resources]:
        """One for each command."""
        return [*[self.resources] * self.resources.nodes, *(service.resources for service in self.services)]

    def sizes(self) -> tuple[object, ...]:
        """Equal for demands that differ only in which services they name."""
        return self.resources, *((service.resources, service.local) for service in self.services)

    @property
    def wants_gpus(self) -> bool:
        return any(request.gpus for request in self.requests())


@dataclass(frozen=True)
class Proposal:
    stage: Placement
    services: dict[Service, Placement]
    """Those that have to start."""


class Capacity:
    """What is free on one machine. GPUs are counted one by one, since two halves on two cards are not a whole."""

    def __init__(self, machine: Machine, foreign_gpus: Collection[int] = ()) -> None:
        self.machine = machine
        self._free = dict(machine.amounts)
        self._gpus = [0.0 if n in foreign_gpus else 1.0 for n in range(machine.cards)]

    def copy(self) -> "Capacity":
        other = copy.copy(self)
        other._free, other._gpus = dict(self._free), list(self._gpus)
        return other

    def free(self, name: str) -> float:
        return self._free.get(name, 0)

    def lacking(self, request: Resources) -> list[str]:
        return [
            name
            for name, amount in request.amounts().items()
            if (self._choose_gpus(request) is None if name == "GPU" else self.free(name) + _ROUNDING < amount)
        ]

    def placement(self, request: Resources) -> Placement:
        """For a request that lacks nothing."""
        gpus = self._choose_gpus(request) or ()
        return Placement(self.machine.id, gpus, self.machine.share_of(gpus[0], request) if gpus else 0)

    def take(self, request: Resources, placement: Placement) -> None:
        for name, amount in (request.amounts() | {"GPU": placement.share * len(placement.gpus)}).items():
            self._free[name] = self.free(name) - amount
        for n in placement.gpus:
            self._gpus[n] -= placement.share

    def reserve(self, request: Resources, at_best: "Capacity") -> None:
        """Keep smaller stages from taking what this one waits for. `at_best` is what is free once all have ended."""
        gpus = sorted(at_best._fitting_gpus(request), key=lambda n: -self._gpus[n])[: math.ceil(request.gpus)]
        self.take(request, Placement("", tuple(gpus), self.machine.share_of(gpus[0], request) if gpus else 0))

    def free_share(self, request: Resources) -> float:
        """The free share of whatever the request is shortest of."""
        return min((self.free(name) / amount for name, amount in request.amounts().items()), default=1)

    def times_over(self, request: Resources, name: str) -> float:
        """How many times the request's amount of one resource is free, with fractions."""
        if name != "GPU":
            return max(0, self.free(name)) / request.amounts()[name]
        return sum(self._times_by_card(request)) / math.ceil(request.gpus)

    def slots_for(self, request: Resources) -> float:
        """How many such requests fit at once."""
        counts = [math.floor(self.times_over(request, name) + _ROUNDING) for name in request.amounts()]
        if request.gpus:
            shares = sum(math.floor(times + _ROUNDING) for times in self._times_by_card(request))
            counts.append(shares // math.ceil(request.gpus))
        return min(counts, default=math.inf)

    def fit_order(self, request: Resources) -> tuple[float, float]:
        """GPU stages fill one node before the next, and others stay off nodes with free GPUs where they can."""
        return -max(self._gpus) if request.gpu_memory else sum(self._gpus), -self.free_share(request)

    def _choose_gpus(self, request: Resources) -> tuple[int, ...] | None:
        """A fraction takes the fullest card, which keeps whole ones free.

        `gpu_memory` says nothing of how much of a card's time is wanted, so it takes the emptiest.
        """
        count, sign = math.ceil(request.gpus), -1 if request.gpu_memory else 1
        fitting = sorted(self._fitting_gpus(request), key=lambda n: sign * self._gpus[n])
        return tuple(fitting[:count]) if len(fitting) >= count else None

    def _times_by_card(self, request: Resources) -> list[float]:
        return [self._gpus[n] / self.machine.share_of(n, request) for n in self._fitting_gpus(request)]

    def _fitting_gpus(self, request: Resources) -> list[int]:
        return [n for n, free in enumerate(self._gpus) if free + _ROUNDING >= self.machine.share_of(n, request)]


Capacities = dict[str, Capacity]
"""By machine."""


def propose(demand: Demand, capacities: Capacities, up: Mapping[Service, Placement]) -> Proposal | None:
    """Places for the stage and for its services that are not `up`, all or none. It takes nothing."""
    homes = {up[service].machine for service in demand.services if service.local and service in up}
    new = [service for service in demand.services if service not in up]
    if demand.resources.nodes > 1:
        return _propose_parts(demand.resources, new, capacities)
    requests = [demand.resources, *(service.resources for service in new)]
    for home in (capacity for capacity in fitting(demand.resources, capacities) if homes <= {capacity.machine.id}):
        if not new:
            return Proposal(home.placement(demand.resources), {})
        for others in itertools.product(*([home] if s.local else fitting(s.resources, capacities) for s in new)):
            if placements := _together(requests, [home, *others]):
                return Proposal(placements[0], dict(zip(new, placements[1:], strict=True)))
    return None


def fitting(request: Resources, capacities: Capacities) -> list[Capacity]:
    """Those with room for one node's part of it, the best first."""
    return sorted((c for c in capacities.values() if not c.lacking(request)), key=lambda c: c.fit_order(request))


def _propose_parts(request: Resources, new: list[Service], capacities: Capacities) -> Proposal | None:
    """The services are placed first, since they have far fewer ways to choose from. None of them is local."""
    if len(fitting(request, capacities)) < request.nodes:
        return None
    requests = [service.resources for service in new]
    for hosts in itertools.product(*(fitting(each, capacities) for each in requests)):
        if (placements := _together(requests, list(hosts))) is None:
            continue
        left = take(
            capacities | {host.machine.id: host.copy() for host in hosts}, zip(requests, placements, strict=True)
        )
        if len(homes := fitting(request, left)) >= request.nodes:
            first, *others = (home.placement(request) for home in homes[: request.nodes])
            return Proposal(replace(first, others=tuple(others)), dict(zip(new, placements, strict=True)))
    return None


def _together(requests: list[Resources], hosts: list[Capacity]) -> list[Placement] | None:
    scratch, placements = {host: host.copy() for host in hosts}, {}
    for n in sorted(range(len(requests)), key=lambda n: size_of(requests[n]), reverse=True):
        capacity, request = scratch[hosts[n]], requests[n]
        if capacity.lacking(request):
            return None
        placements[n] = capacity.placement(request)
        capacity.take(request, placements[n])
    return [placements[n] for n in sorted(placements)]


def take(capacities: Capacities, taken: Iterable[tuple[Resources, Placement]]) -> Capacities:
    for request, placement in taken:
        for part in placement.parts:
            if part.machine in capacities:
                capacities[part.machine].take(request, part)
    return capacities


def all_fit(requests: Iterable[Resources], machines: Sequence[Machine]) -> bool:
    """Whether idle machines could run all of them at once."""
    capacities = {machine.id: Capacity(machine) for machine in machines}
    for request in requests:
        if (proposal := propose(Demand(request), capacities, {})) is None:
            return False
        take(capacities, [(request, proposal.stage)])
    return True


def could_ever_run(demand: Demand, machines: Sequence[Machine]) -> bool:
    capacities = {str(n): Capacity(replace(machine, id=str(n))) for n, machine in enumerate(machines)}
    return propose(demand, capacities, {}) is not None


def why_impossible(request: Resources, machines: Sequence[Machine]) -> str | None:
    """A type of node, which has no id, may be among `machines` many times."""
    able = [machine for machine in machines if machine.could_run(request)]
    copies = Counter((machine.id, machine.name, machine.most) for machine in able)
    if (count := sum(min(times, most) for (*_, most), times in copies.items())) >= request.nodes:
        return None
    if able and len(machines) == 1:
        remedy = "Use cluster=slurm, or give cluster.address a larger one"
        return f"it asks for {request.describe()}, but this Ray has only one node. {remedy}"
    if able:
        return f"it asks for {request.describe()}, but at most {count:g} can offer that"
    wanted = request.amounts()
    most = {name: max((machine.amounts.get(name, 0) for machine in machines), default=0) for name in wanted}
    short = {name: most[name] for name in wanted if most[name] < wanted[name]}
    largest_card = max((size for machine in machines for size in machine.card_bytes), default=0)
    offer = "no node has all of that"
    if any(short.values()):
        offer = f"the most on any node is {describe_amounts({k: v for k, v in short.items() if v})}"
    elif short:
        offer = "no node has any " + ", ".join(name.replace("_type:", " ") for name in short)
        if f"accelerator_type:{request.accelerator}" in short and any(not m.id and m.name for m in machines):
            offer += f". {undeclared_accelerator(request)}"
    elif request.gpu_memory > largest_card:
        offer = f"the largest card has {largest_card / 1e9:.3g} GB"
    return f"it asks for {request.describe()}, but {offer}"


def undeclared_accelerator(request: Resources) -> str:
    """Ray fills that resource in by itself only on AWS."""
    return f"The autoscaler adds one only if its type declares the resource accelerator_type:{request.accelerator}"


def size_of(request: Resources) -> tuple[float, ...]:
    whole_gpus = 0 if request.gpu_memory else request.gpus
    each = whole_gpus, request.gpu_memory, request.cpus, request.memory, sum(amount for _, amount in request.custom)
    return *(amount * request.nodes for amount in each), request.nodes
