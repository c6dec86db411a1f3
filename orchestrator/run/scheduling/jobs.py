"""The stages as the scheduler knows them: what waits for what, and how long the way to the end is."""

from collections import defaultdict
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

from orchestrator.plan.resources import Resources
from orchestrator.run.scheduling.placement import Demand, Service
from orchestrator.run.scheduling.protocol import FinalState


@dataclass(frozen=True)
class Job:
    id: str
    needs: tuple[str, ...]
    resources: Resources
    retries: int = 0
    expected_seconds: float = 1
    services: tuple[Service, ...] = ()
    after: tuple[str, ...] = ()
    """It waits for these to end, however they do. An id that no job has counts as ended."""
    trials: tuple[str, ...] = ()
    """Those that need it."""

    @property
    def demand(self) -> Demand:
        return Demand(self.resources, self.services)


class JobGraph:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.final_states: dict[str, FinalState] = {}
        self.unended: dict[str, None] = {}
        self.position: dict[str, int] = {}
        self.dependents: dict[str, list[str]] = defaultdict(list)
        self.followers: dict[str, list[str]] = defaultdict(list)
        """By job, those that have it in their `after`."""
        self.critical_path: dict[str, float] = {}
        """The expected seconds from each job's start to the end of the last one that waits for it."""
        self.leads_to: dict[str, frozenset[str]] = {}

    def add(self, job: Job) -> None:
        """A job that is known keeps what it had, and gains what is new in `after` and `trials`."""
        if job.id not in self.jobs:
            self.position[job.id], self.jobs[job.id] = len(self.jobs), replace(job, after=())
            for need in job.needs:
                self.dependents[need].append(job.id)
        known = self.jobs[job.id]
        more = [earlier for earlier in dict.fromkeys(job.after) if earlier not in known.after]
        for earlier in more:
            self.followers[earlier].append(job.id)
        trials = tuple(dict.fromkeys((*known.trials, *job.trials)))
        self.jobs[job.id] = replace(known, after=(*known.after, *more), trials=trials)

    def open(self, job: str) -> None:
        self.final_states.pop(job, None)
        self.unended[job] = None

    def end(self, job: str, state: FinalState) -> None:
        self.final_states[job] = state
        del self.unended[job]

    def waits_for(self, job: str) -> list[str]:
        return [earlier for earlier in self.jobs[job].after if earlier in self.unended] if job in self.jobs else []

    def is_ready(self, job: str) -> bool:
        return all(self.final_states.get(need) == "ok" for need in self.jobs[job].needs) and not self.waits_for(job)

    def successors(self, job: str) -> list[str]:
        return [later for later in (*self.dependents[job], *self.followers[job]) if later in self.unended]

    def measure_paths(self) -> None:
        """Of all unended jobs, since a new one lengthens the paths of those that it waits for."""
        successors = {job: self.successors(job) for job in self.unended}
        for job in TopologicalSorter(successors).static_order():
            longest = max((self.critical_path[later] for later in successors[job]), default=0)
            self.critical_path[job] = self.jobs[job].expected_seconds + longest
            own = frozenset(service.id for service in self.jobs[job].services)
            self.leads_to[job] = own.union(*(self.leads_to[later] for later in successors[job]))
