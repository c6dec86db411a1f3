"""Decides what happens next. It is told what has happened and returns actions; it reads no clock and no disk."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.plan.resources import Resources
from orchestrator.run.scheduling.placement import Capacity, Machine, Placement, Queue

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


@dataclass(frozen=True)
class CacheMiss:
    """A look-up found no result, and nobody else making it."""

    job: str


@dataclass(frozen=True)
class Succeeded:
    job: str


@dataclass(frozen=True)
class Failed:
    job: str
    lost: bool = False
    """Its Ray worker or node died. That costs none of its retries."""


@dataclass(frozen=True)
class Deferred:
    """Nothing was tried. Look again later."""

    job: str
    seconds: float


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
    state: FinalState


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
Action = LookUp | Start | Stop | BackOff | Settle


class Scheduler:
    def __init__(self) -> None:
        self.queue = Queue()
        self.running: dict[str, Placement] = {}
        self.final_states: dict[str, FinalState] = {}
        self._jobs: dict[str, Job] = {}
        self._position: dict[str, int] = {}
        self._dependents: dict[str, list[str]] = defaultdict(list)
        self._critical_path: dict[str, float] = {}
        """The expected seconds from each job's start to the end of its last dependent."""
        self._wake_at: dict[str, float] = {}
        self._stopping: dict[str, FinalState | None] = {}
        """How each will end. None if it is wanted again, and so starts anew once it has stopped."""
        self._failures: Counter[tuple[str, bool]] = Counter()
        self._now = 0.0
        self._machines: Sequence[Machine] = ()
        self._foreign_gpus: Collection[int] = ()

    @property
    def idle(self) -> bool:
        return len(self.final_states) == len(self._jobs)

    def handle(self, event: Event) -> list[Action]:
        """Takes how a job's look-up or attempt has ended."""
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
            job = self._jobs[event.job]
            self.queue.push(job.id, job.resources, self._critical_path[job.id], self._position[job.id])
        return []

    def capacities(self) -> list[Capacity]:
        capacities = {machine.id: Capacity(machine, self._foreign_gpus) for machine in self._machines}
        for job, placement in self.running.items():
            if placement.machine in capacities:
                capacities[placement.machine].take(self._jobs[job].resources, placement.gpus)
        return list(capacities.values())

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
        doomed = [job.id for job in jobs if any(self.final_states.get(n) in ("failed", "blocked") for n in job.needs)]
        blocked = [action for job in doomed for action in self._settle(job, "blocked")]
        return [*blocked, *(LookUp(job.id) for job in jobs if self._is_ready(job.id))]

    def advance(self, now: float, machines: Sequence[Machine], foreign_gpus: Collection[int] = ()) -> list[Action]:
        """Starts whatever fits. `foreign_gpus` are those that other sweeps hold, on an embedded Ray."""
        self._now, self._machines, self._foreign_gpus = now, machines, foreign_gpus
        due = [job for job, until in self._wake_at.items() if until <= now]
        for job in due:
            del self._wake_at[job]
        starts = [Start(job, placement) for job, placement in self.queue.dispatch(self.capacities())]
        self.running.update((start.job, start.placement) for start in starts)
        return [*starts, *map(LookUp, due)]

    def cancel(self, jobs: set[str], state: FinalState) -> list[Action]:
        actions: list[Action] = []
        self.queue.discard(jobs)
        for job in self._jobs:
            if job in jobs and job in self.running and not self._stopping.get(job):
                self._stopping[job] = state
                actions.append(Stop(job, state))
            elif job in jobs and job not in self.running:
                self._wake_at.pop(job, None)
                actions += self._settle(job, state)
        return actions

    def _retry_or_fail(self, event: Failed) -> list[Action]:
        self._failures[event.job, event.lost] += 1
        count = self._failures[event.job, event.lost]
        if count > (MOST_LOSSES if event.lost else self._jobs[event.job].retries):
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
            actions.append(Settle(job, state))
            if state == "ok":
                actions += [LookUp(dependent) for dependent in self._dependents[job] if self._is_ready(dependent)]
            else:
                settling += [(d, state if state in _STOPPED else "blocked") for d in self._dependents[job]]
        return actions

    def _is_ready(self, job: str) -> bool:
        needs = self._jobs[job].needs
        return job not in self.final_states and all(self.final_states.get(need) == "ok" for need in needs)
