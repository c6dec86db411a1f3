"""Decides what happens next. It is told what has happened and returns actions; it reads no clock and no disk."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from orchestrator.plan.resources import Resources
from orchestrator.run.scheduling.placement import (
    Capacities,
    Capacity,
    Demand,
    Machine,
    Placement,
    Service,
    propose,
    take,
)
from orchestrator.run.scheduling.queue import Queue, Shape
from orchestrator.run.scheduling.services import ServiceRun, Services

MOST_LOSSES = 3
_MOST_BACKOFF_SECONDS = 300
FinalState = Literal["ok", "failed", "blocked", "cancelled", "pruned"]
_STOPPED = ("cancelled", "pruned")


@dataclass(frozen=True)
class Job:
    id: str
    needs: tuple[str, ...]
    resources: Resources
    retries: int = 0
    expected_seconds: float = 1
    services: tuple[Service, ...] = ()
    after: tuple[str, ...] = ()
    """It waits for these to end, however they do."""
    trials: tuple[str, ...] = ()

    @property
    def demand(self) -> Demand:
        return Demand(self.resources, self.services)


@dataclass(frozen=True)
class CacheMiss:
    """A look-up found no result, and nobody else making it."""

    job: str
    demand: Demand | None = None
    """What it needs now, if that may have changed."""


@dataclass(frozen=True)
class Succeeded:
    job: str


@dataclass(frozen=True)
class Failed:
    job: str
    lost: bool = False
    """Its Ray worker or node died. That costs none of its retries."""
    for_good: bool = False


@dataclass(frozen=True)
class Deferred:
    """Nothing was tried. Look again later."""

    job: str
    seconds: float


@dataclass(frozen=True)
class ServiceReady:
    service: Service


@dataclass(frozen=True)
class ServiceOutdated:
    """Its users go on, and later ones get a new run of it."""

    service: Service


@dataclass(frozen=True)
class ServiceEnded:
    service: Service


@dataclass(frozen=True)
class LookUp:
    job: str


@dataclass(frozen=True)
class Start:
    job: str
    placement: Placement


@dataclass(frozen=True)
class Stop:
    job: str
    state: FinalState | Literal["service_lost"]


@dataclass(frozen=True)
class StartService:
    service: Service
    placement: Placement
    first_user: str


@dataclass(frozen=True)
class StopService:
    service: Service


@dataclass(frozen=True)
class BackOff:
    job: str
    seconds: float


@dataclass(frozen=True)
class Settle:
    """The job has reached its final state."""

    job: str
    state: FinalState


Event = CacheMiss | Succeeded | Failed | Deferred
ServiceEvent = ServiceReady | ServiceOutdated | ServiceEnded
JobAction = LookUp | Start | Stop | BackOff | Settle
Action = JobAction | StartService | StopService


class Scheduler:
    def __init__(self) -> None:
        self.queue = Queue()
        self.running: dict[str, Placement] = {}
        self.waiting: dict[str, Placement] = {}
        """Jobs that hold their resources while their services start, so that no service is up in vain."""
        self.services = Services(self._unused)
        self.final_states: dict[str, FinalState] = {}
        self._jobs: dict[str, Job] = {}
        self._position: dict[str, int] = {}
        self._dependents: dict[str, list[str]] = defaultdict(list)
        self._critical_path: dict[str, float] = {}
        """The expected seconds from each job's start to the end of its last dependent."""
        self._leads_to: dict[str, frozenset[str]] = {}
        self._wake_at: dict[str, float] = {}
        self._stopping: dict[str, FinalState | None] = {}
        """How each will end. None if it is wanted again, and so starts anew once it has stopped."""
        self._failures: Counter[tuple[str, bool]] = Counter()
        self._now = 0.0
        self._machines: Sequence[Machine] = ()
        self._foreign_gpus: Collection[int] = ()

    @property
    def idle(self) -> bool:
        return len(self.final_states) == len(self._jobs) and not self.services.runs

    def handle(self, event: Event) -> list[Action]:
        """Takes how a job's look-up or attempt has ended."""
        self.services.release(event.job, self._now)
        if self.running.pop(event.job, None) is None and isinstance(event, Failed) and event.lost:
            self.queue.discard({event.job})  # The cluster was lost while it waited.
        if event.job in self.final_states:
            return []
        if isinstance(event, Succeeded):
            return self._settle(event.job, "ok")
        if event.job in self._stopping:
            stopped = self._stopping.pop(event.job)
            return self._settle(event.job, stopped) if stopped else [LookUp(event.job)]
        if isinstance(event, Failed):
            return self._retry_or_fail(event)
        if isinstance(event, Deferred):
            self._wake_at[event.job] = self._now + event.seconds
        else:
            self._enqueue(self._jobs[event.job], event.demand)
        return []

    def handle_service(self, event: ServiceEvent) -> list[Action]:
        run = self.services.runs[event.service]
        if isinstance(event, ServiceOutdated):
            run.retired = True
            return []
        if isinstance(event, ServiceReady):
            run.start_seconds, run.idle_since = self._now - run.started_at, self._now
            return list(self._start_served())
        del self.services.runs[event.service]
        # Those that have not started are looked up again, since the service may have failed for good.
        unstarted = [job for job, demand in self.queue.in_order() if event.service in demand.services]
        unstarted += sorted(run.users & self.waiting.keys())
        self._withdraw(set(unstarted))
        lost = (job for job in sorted(run.users) if job in self.running and job not in self._stopping)
        return [*(Stop(job, "service_lost") for job in lost), *map(LookUp, unstarted)]

    def placements(self) -> list[Placement]:
        return [placement for _, placement in self._taken(())]

    def in_order(self) -> list[tuple[str, Demand]]:
        return self.queue.in_order({service.id for service in self.services.up()})

    def capacities(self, without: Collection[Service] = ()) -> Capacities:
        return take(self._unused(), self._taken(without))

    def add(self, jobs: Sequence[Job]) -> list[Action]:
        """`jobs` are in topological order. One that was cancelled or pruned is wanted again."""
        self._stopping.update((job.id, None) for job in jobs if job.id in self.running and job.id in self._stopping)
        jobs = [job for job in jobs if job.id not in self._jobs or self.final_states.get(job.id) in _STOPPED]
        for job in jobs:
            if self.final_states.pop(job.id, None) is None:
                self._jobs[job.id], self._position[job.id] = job, len(self._jobs)
                for need in job.needs:
                    self._dependents[need].append(job.id)
        for job in reversed(jobs):
            longest = max((self._critical_path[dependent] for dependent in self._dependents[job.id]), default=0)
            self._critical_path[job.id] = job.expected_seconds + longest
            later = (self._leads_to[dependent] for dependent in self._dependents[job.id])
            self._leads_to[job.id] = frozenset(service.id for service in job.services).union(*later)
            self.services.want(job.id, self._jobs[job.id].demand)
        doomed = [job.id for job in jobs if any(self.final_states.get(n) in ("failed", "blocked") for n in job.needs)]
        blocked = [action for job in doomed for action in self._settle(job, "blocked")]
        return [*blocked, *(LookUp(job.id) for job in jobs if self._is_ready(job.id))]

    def advance(self, now: float, machines: Sequence[Machine], foreign_gpus: Collection[int] = ()) -> list[Action]:
        """Starts whatever fits. `foreign_gpus` are those that other sweeps hold, on an embedded Ray."""
        self._now, self._machines, self._foreign_gpus = now, machines, foreign_gpus
        due = [job for job, until in self._wake_at.items() if until <= now]
        for job in due:
            del self._wake_at[job]
        actions: list[Action] = [*self._stop(self.services.unneeded()), *self._dispatch(), *self._start_served()]
        if self.services.runs and not due:
            waiting = [shape.demand for shape in self._shapes_in_order()]
            stalled = not (self.running or self.waiting)
            actions += self._stop(self.services.in_the_way(waiting, self.capacities, now, stalled=stalled))
        return [*actions, *map(LookUp, due)]

    def cancel(self, jobs: set[str], state: FinalState) -> list[Action]:
        actions: list[Action] = []
        self._withdraw(jobs)
        for job in self._jobs:
            if job in jobs and job in self.running and not self._stopping.get(job):
                self._stopping[job] = state
                actions.append(Stop(job, state))
            elif job in jobs and job not in self.running:
                self._wake_at.pop(job, None)
                actions += self._settle(job, state)
        return actions

    def _enqueue(self, job: Job, demand: Demand | None) -> None:
        if demand and demand != job.demand:
            self.services.unwant(job.id, job.demand)
            self._jobs[job.id] = job = replace(job, resources=demand.resources, services=demand.services)
            self.services.want(job.id, demand)
        shape = Shape(job.demand, self._leads_to[job.id])
        self.queue.push(job.id, shape, self._critical_path[job.id], self._position[job.id])

    def _withdraw(self, jobs: set[str]) -> None:
        self.queue.discard(jobs)
        for job in jobs & self.waiting.keys():
            del self.waiting[job]
            self.services.release(job, self._now)

    def _dispatch(self) -> Iterator[StartService]:
        """Gives resources, in order, to every job that fits without delaying one ahead of it."""
        free, services, stuck = self.capacities(), self.services, set[object]()
        shapes = self._shapes_in_order()
        while shapes:
            demand, up = (shape := shapes.pop(0)).demand, services.up()
            # A sweep may have a service for each trial. Those that are not up differ only in their size.
            size = demand.sizes(), *(service for service in demand.services if service in services.runs)
            if size in stuck or services.is_between_runs(demand):
                continue
            if not ((proposal := propose(demand, free, up)) and services.admits(proposal, up)):
                stuck.add(size)
                self._reserve(demand, free)
                continue
            job = self.queue.pop(shape)
            self.waiting[job] = proposal.stage
            take(free, [(demand.resources, proposal.stage), *((s.resources, p) for s, p in proposal.services.items())])
            for service, placement in proposal.services.items():
                services.runs[service] = ServiceRun(placement, self._now)
                yield StartService(service, placement, job)
            for service in demand.services:
                services.runs[service].users.add(job)
            shapes = self._shapes_in_order()

    def _reserve(self, demand: Demand, free: Capacities) -> None:
        """Not for a stage that has to wait for a service to end: that would keep the service's users from running."""
        up = self.services.up()
        at_best = self.services.room_beside(up)
        if not ((proposal := propose(demand, at_best, up)) and self.services.admits(proposal, up)):
            return
        hosts = [proposal.stage.machine]
        if not demand.services:
            hosts = [machine for machine, capacity in at_best.items() if not capacity.lacking(demand.resources)]
        host = max(hosts, key=lambda machine: free[machine].free_share(demand.resources))
        free[host].reserve(demand.resources, at_best[host])
        for service, placement in proposal.services.items():
            free[placement.machine].reserve(service.resources, at_best[placement.machine])

    def _start_served(self) -> Iterator[Start]:
        for job in [job for job in self.waiting if self.services.are_ready(self._jobs[job].demand)]:
            self.running[job] = self.waiting.pop(job)
            yield Start(job, self.running[job])

    def _stop(self, services: list[Service]) -> Iterator[StopService]:
        for service in services:
            run = self.services.runs[service]
            run.retired = run.stopping = True
            yield StopService(service)

    def _shapes_in_order(self) -> list[Shape]:
        return self.queue.shapes_in_order({service.id for service in self.services.up()})

    def _unused(self) -> Capacities:
        return {machine.id: Capacity(machine, self._foreign_gpus) for machine in self._machines}

    def _taken(self, without: Collection[Service]) -> Iterator[tuple[Resources, Placement]]:
        yield from ((self._jobs[job].resources, placed) for job, placed in (self.running | self.waiting).items())
        yield from ((s.resources, run.placement) for s, run in self.services.runs.items() if s not in without)

    def _retry_or_fail(self, event: Failed) -> list[Action]:
        self._failures[event.job, event.lost] += 1
        count = self._failures[event.job, event.lost]
        if event.for_good or count > (MOST_LOSSES if event.lost else self._jobs[event.job].retries):
            return self._settle(event.job, "failed")
        seconds = 0 if event.lost else min(2 ** (count - 1), _MOST_BACKOFF_SECONDS)
        self._wake_at[event.job] = self._now + seconds
        return [BackOff(event.job, seconds)]

    def _settle(self, job: str, state: FinalState) -> list[Action]:
        actions: list[Action] = []
        settling = [(job, state)]
        while settling:
            job, state = settling.pop()
            if job in self.final_states:
                continue
            self.final_states[job] = state
            self.services.unwant(job, self._jobs[job].demand)
            actions.append(Settle(job, state))
            if state == "ok":
                actions += [LookUp(dependent) for dependent in self._dependents[job] if self._is_ready(dependent)]
            else:
                settling += [(d, state if state in _STOPPED else "blocked") for d in self._dependents[job]]
        return actions

    def _is_ready(self, job: str) -> bool:
        needs = self._jobs[job].needs
        return job not in self.final_states and all(self.final_states.get(need) == "ok" for need in needs)
