"""Decides what happens next. Events go in and actions come out; it reads no clock and no disk."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.plan.resources import Resources
from orchestrator.run.scheduling.placement import Machine, Placement, Queue, Room

MOST_LOSSES = 3
_MOST_BACKOFF_SECONDS = 300
Ending = Literal["ok", "failed", "blocked", "cancelled", "pruned"]
_CALLED_OFF = ("cancelled", "pruned")


@dataclass(frozen=True)
class Job:
    id: str
    needs: tuple[str, ...]
    resources: Resources
    retries: int = 0
    expected_seconds: float = 1


@dataclass(frozen=True)
class Added:
    jobs: Sequence[Job]
    """Each after those that it needs. One that was called off is wanted again."""


@dataclass(frozen=True)
class Missing:
    """A look-up found no result, and nobody else making it."""

    job: str


@dataclass(frozen=True)
class Succeeded:
    job: str


@dataclass(frozen=True)
class Failed:
    job: str
    lost: bool = False


@dataclass(frozen=True)
class Deferred:
    """Nothing was tried. Look again later."""

    job: str
    seconds: float


@dataclass(frozen=True)
class Cancelled:
    jobs: frozenset[str]
    ending: Ending = "cancelled"


@dataclass(frozen=True)
class Tick:
    now: float
    machines: Sequence[Machine]
    foreign_gpus: frozenset[int] = frozenset()
    """On an embedded Ray, the GPUs that other sweeps hold."""


@dataclass(frozen=True)
class LookUp:
    job: str


@dataclass(frozen=True)
class Launch:
    job: str
    placement: Placement


@dataclass(frozen=True)
class Stop:
    job: str
    ending: Ending = "cancelled"


@dataclass(frozen=True)
class BackOff:
    job: str
    seconds: float


@dataclass(frozen=True)
class Settle:
    job: str
    ending: Ending


Event = Added | Missing | Succeeded | Failed | Deferred | Cancelled | Tick
Action = LookUp | Launch | Stop | BackOff | Settle


class Scheduler:
    def __init__(self) -> None:
        self.queue = Queue()
        self.running: dict[str, Placement] = {}
        self.endings: dict[str, Ending] = {}
        self._jobs: dict[str, Job] = {}
        self._position: dict[str, int] = {}
        self._followers: dict[str, list[str]] = defaultdict(list)
        self._path_seconds: dict[str, float] = {}
        self._asleep_until: dict[str, float] = {}
        self._stopping: dict[str, Ending | None] = {}
        """How each will end. None if it is wanted again, and so starts anew once it has stopped."""
        self._failures: Counter[tuple[str, bool]] = Counter()
        self._tick = Tick(0, ())

    @property
    def idle(self) -> bool:
        return len(self.endings) == len(self._jobs)

    def handle(self, event: Event) -> list[Action]:
        match event:
            case Added(jobs):
                return self._add(jobs)
            case Tick():
                return self._advance(event)
            case Cancelled(jobs, ending):
                return self._cancel(jobs, ending)
        self.running.pop(event.job, None)
        if event.job in self.endings:
            return []
        if isinstance(event, Succeeded):
            return self._settle(event.job, "ok")
        if event.job in self._stopping:
            called_off = self._stopping.pop(event.job)
            return self._settle(event.job, called_off) if called_off else [LookUp(event.job)]
        if isinstance(event, Failed):
            return self._retry_or_fail(event)
        if isinstance(event, Deferred):
            self._asleep_until[event.job] = self._tick.now + event.seconds
        else:
            job = self._jobs[event.job]
            self.queue.push(job.id, job.resources, self._path_seconds[job.id], self._position[job.id])
        return []

    def rooms(self) -> list[Room]:
        rooms = {machine.id: Room(machine, self._tick.foreign_gpus) for machine in self._tick.machines}
        for job, placement in self.running.items():
            if placement.machine in rooms:
                rooms[placement.machine].take(self._jobs[job].resources, placement.gpus)
        return list(rooms.values())

    def _add(self, jobs: Sequence[Job]) -> list[Action]:
        self._stopping.update((job.id, None) for job in jobs if job.id in self.running and job.id in self._stopping)
        jobs = [job for job in jobs if job.id not in self._jobs or self.endings.get(job.id) in _CALLED_OFF]
        for job in jobs:
            if self.endings.pop(job.id, None) is None:
                self._jobs[job.id], self._position[job.id] = job, len(self._jobs)
                for need in job.needs:
                    self._followers[need].append(job.id)
        for job in reversed(jobs):
            ahead = max((self._path_seconds[follower] for follower in self._followers[job.id]), default=0)
            self._path_seconds[job.id] = job.expected_seconds + ahead
        doomed = [job.id for job in jobs if any(self.endings.get(n) in ("failed", "blocked") for n in job.needs)]
        blocked = [action for job in doomed for action in self._settle(job, "blocked")]
        return [*blocked, *(LookUp(job.id) for job in jobs if self._is_ready(job.id))]

    def _advance(self, tick: Tick) -> list[Action]:
        self._tick = tick
        awake = [job for job, until in self._asleep_until.items() if until <= tick.now]
        for job in awake:
            del self._asleep_until[job]
        launches = [Launch(job, placement) for job, placement in self.queue.dispatch(self.rooms())]
        self.running.update((launch.job, launch.placement) for launch in launches)
        return [*launches, *map(LookUp, awake)]

    def _cancel(self, jobs: frozenset[str], ending: Ending) -> list[Action]:
        actions: list[Action] = []
        self.queue.discard(set(jobs))
        for job in self._jobs:
            if job in jobs and job in self.running and not self._stopping.get(job):
                self._stopping[job] = ending
                actions.append(Stop(job, ending))
            elif job in jobs and job not in self.running:
                self._asleep_until.pop(job, None)
                actions += self._settle(job, ending)
        return actions

    def _retry_or_fail(self, event: Failed) -> list[Action]:
        self._failures[event.job, event.lost] += 1
        count = self._failures[event.job, event.lost]
        if count > (MOST_LOSSES if event.lost else self._jobs[event.job].retries):
            return self._settle(event.job, "failed")
        seconds = 0 if event.lost else min(2 ** (count - 1), _MOST_BACKOFF_SECONDS)
        self._asleep_until[event.job] = self._tick.now + seconds
        return [BackOff(event.job, seconds)]

    def _settle(self, job: str, ending: Ending) -> list[Action]:
        actions: list[Action] = []
        settling = [(job, ending)]
        while settling:
            job, ending = settling.pop()
            if job in self.endings:
                continue
            self.endings[job] = ending
            actions.append(Settle(job, ending))
            if ending == "ok":
                actions += [LookUp(follower) for follower in self._followers[job] if self._is_ready(follower)]
            else:
                settling += [(f, ending if ending in _CALLED_OFF else "blocked") for f in self._followers[job]]
        return actions

    def _is_ready(self, job: str) -> bool:
        return job not in self.endings and all(self.endings.get(need) == "ok" for need in self._jobs[job].needs)
