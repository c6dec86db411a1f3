"""Decides what happens next. It is told what has happened and returns actions; it reads no clock and no disk."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from orchestrator.plan.resources import Resources
from orchestrator.run.scheduling.backlog import Backlog
from orchestrator.run.scheduling.jobs import Job, JobGraph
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
from orchestrator.run.scheduling.protocol import (
    Action,
    BackOff,
    Deferred,
    Event,
    Failed,
    FinalState,
    LookUp,
    ServiceEvent,
    ServiceOutdated,
    ServiceReady,
    Settle,
    Start,
    StartService,
    Stop,
    StopService,
    Succeeded,
)
from orchestrator.run.scheduling.queue import URGENT, Queue, Shape
from orchestrator.run.scheduling.services import ServiceRun, Services

MOST_LOSSES = 3
_MOST_BACKOFF_SECONDS = 300
_STOPPED = ("cancelled", "pruned")


class Scheduler:
    def __init__(self) -> None:
        self._graph = JobGraph()
        self._jobs = self._graph.jobs
        self.final_states = self._graph.final_states
        self.queue = Queue()
        self.running: dict[str, Placement] = {}
        self.waiting: dict[str, Placement] = {}
        """Jobs that hold their resources while their services start, so that no service is up in vain."""
        self.services = Services(self._unused)
        self._backlog = Backlog()
        self._started_at: dict[str, float] = {}
        self._held: set[str] = set()
        """Jobs that are looked up once all that they wait for has ended."""
        self._wake_at: dict[str, float] = {}
        self._stopping: dict[str, FinalState | None] = {}
        """How each will end. None if it is wanted again, and so starts anew once it has stopped."""
        self._failures: Counter[tuple[str, bool]] = Counter()
        self._now = 0.0
        self._machines: Sequence[Machine] = ()
        self._foreign_gpus: Collection[int] = ()

    @property
    def idle(self) -> bool:
        return not self._graph.unended and not self.services.runs

    def waits_for(self, job: str) -> list[str]:
        """Those in its `after` that have not ended."""
        return self._graph.waits_for(job)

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
            return self._settle(event.job, stopped) if stopped else self._look_up([event.job])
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
        return [*(Stop(job, "service_lost") for job in lost), *self._look_up(unstarted)]

    def placements(self) -> list[Placement]:
        return [part for _, placement in self._taken(()) for part in placement.parts]

    def in_order(self) -> list[tuple[str, Demand]]:
        return self.queue.in_order({service.id for service in self.services.up()})

    def capacities(self, without: Collection[Service] = ()) -> Capacities:
        return take(self._unused(), self._taken(without))

    def add(self, jobs: Sequence[Job]) -> list[Action]:
        """`jobs` come after those that they need. One that was cancelled or pruned is wanted again.

        A known job may come with more `trials`, and with more in `after`, which it waits for unless it has started.
        """
        graph = self._graph
        opened = [job.id for job in jobs if job.id not in self._jobs or self.final_states.get(job.id) in _STOPPED]
        for job in jobs:
            if job.id in self.running and job.id in self._stopping:
                self._stopping[job.id] = None
            elif job.id in self.running or job.id in self.waiting:
                job = replace(job, after=())
            graph.add(job)
        for name in opened:
            graph.open(name)
            self.services.want(name, self._jobs[name].demand)
        graph.measure()
        for name in graph.unended:
            self._backlog.put(self._jobs[name], graph.critical_path[name])
        self.queue.discard(queued := self.queue.jobs())
        for name in sorted(queued, key=graph.position.__getitem__):
            self._enqueue(self._jobs[name], None)
        failed = ("failed", "blocked")
        doomed = [name for name in opened if any(self.final_states.get(n) in failed for n in self._jobs[name].needs)]
        blocked = [action for name in doomed for action in self._settle(name, "blocked")]
        return [*blocked, *self._look_up(name for name in opened if name in graph.unended)]

    def advance(self, now: float, machines: Sequence[Machine], foreign_gpus: Collection[int] = ()) -> list[Action]:
        """Starts whatever fits. `foreign_gpus` are those that other sweeps hold, on an embedded Ray."""
        self._now, self._machines, self._foreign_gpus = now, machines, foreign_gpus
        due = [job for job, until in self._wake_at.items() if until <= now]
        for job in due:
            del self._wake_at[job]
        actions: list[Action] = [*self._stop(self.services.unneeded()), *self._dispatch(), *self._start_served()]
        if self.services.runs and not due:
            waiting = [demand for _, demand in self._firsts()]
            stalled = not (self.running or self.waiting)
            actions += self._stop(self.services.in_the_way(waiting, self.capacities, now, stalled=stalled))
        return [*actions, *self._look_up(due)]

    def cancel(self, jobs: set[str], state: FinalState) -> list[Action]:
        actions: list[Action] = []
        self._withdraw(jobs)
        self._held -= jobs  # Or the end of one would have the next looked up.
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
            self._backlog.put(job, self._graph.critical_path[job.id])
        if self._graph.waits_for(job.id):
            self._held.add(job.id)
            return
        graph, turn = self._graph, self._graph.turn(job.id)
        self.queue.push(
            job.id,
            Shape(job.demand, graph.leads_to[job.id]),
            turn=URGENT if turn is None else turn,
            critical_path=graph.critical_path[job.id],
            position=graph.position[job.id],
            seconds=job.expected_seconds,
        )

    def _withdraw(self, jobs: set[str]) -> None:
        self.queue.discard(jobs)
        for job in jobs & self.waiting.keys():
            del self.waiting[job]
            self.services.release(job, self._now)

    def _dispatch(self) -> Iterator[StartService]:
        """Gives resources, in order, to every job that fits without delaying one ahead of it."""
        free, services, stuck = self.capacities(), self.services, set[object]()
        elapsed = {job: self._now - self._started_at[job] for job in self.running}
        self.queue.outlook = self._backlog.outlook(elapsed, services.room_beside(services.up()))
        firsts = self._firsts()
        while firsts:
            (job, demand), up = firsts.pop(0), services.up()
            alike = services.likeness(demand)  # A sweep may have a service for each trial.
            if alike in stuck or services.is_between_runs(demand):
                continue
            if not ((proposal := propose(demand, free, up)) and services.admits(proposal, up)):
                stuck.add(alike)
                self._reserve(demand, free)
                continue
            self.queue.take(job)
            self.waiting[job] = proposal.stage
            take(free, [(demand.resources, proposal.stage), *((s.resources, p) for s, p in proposal.services.items())])
            for service, placement in proposal.services.items():
                services.runs[service] = ServiceRun(placement, self._now)
                yield StartService(service, placement, job)
            for service in demand.services:
                services.runs[service].users.add(job)
            firsts = self._firsts()

    def _reserve(self, demand: Demand, free: Capacities) -> None:
        """Not for a stage that has to wait for a service to end: that would keep the service's users from running."""
        up = self.services.up()
        at_best = self.services.room_beside(up)
        if not ((proposal := propose(demand, at_best, up)) and self.services.admits(proposal, up)):
            return
        hosts = [part.machine for part in proposal.stage.parts]
        if not demand.services:
            hosts = [machine for machine, capacity in at_best.items() if not capacity.lacking(demand.resources)]
        hosts.sort(key=lambda machine: -free[machine].free_share(demand.resources))
        for host in hosts[: demand.resources.nodes]:
            free[host].reserve(demand.resources, at_best[host])
        for service, placement in proposal.services.items():
            free[placement.machine].reserve(service.resources, at_best[placement.machine])

    def _start_served(self) -> Iterator[Start]:
        for job in [job for job in self.waiting if self.services.are_ready(self._jobs[job].demand)]:
            self.running[job] = self.waiting.pop(job)
            self._started_at[job] = self._now
            yield Start(job, self.running[job])

    def _stop(self, services: list[Service]) -> Iterator[StopService]:
        for service in services:
            run = self.services.runs[service]
            run.retired = run.stopping = True
            yield StopService(service)

    def _firsts(self) -> list[tuple[str, Demand]]:
        return self.queue.firsts({service.id for service in self.services.up()})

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
        settling, freed = [(job, state)], []
        while settling:
            job, state = settling.pop()
            if job in self.final_states:
                continue
            self._graph.end(job, state)
            self._held.discard(job)
            self._backlog.remove(job)
            self.services.unwant(job, self._jobs[job].demand)
            actions.append(Settle(job, state))
            freed += self._graph.successors(job)
            if state != "ok":
                settling += [(d, state if state in _STOPPED else "blocked") for d in self._graph.dependents[job]]
        return [*actions, *self._look_up(job for job in dict.fromkeys(freed) if job in self._held)]

    def _look_up(self, jobs: Iterable[str]) -> list[Action]:
        """Those that are ready. The others are held until they are."""
        actions: list[Action] = []
        for job in jobs:
            if self._graph.is_ready(job):
                self._held.discard(job)
                actions.append(LookUp(job))
            else:
                self._held.add(job)
        return actions
