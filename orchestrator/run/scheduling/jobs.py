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
        self._turns: dict[str, int] = {}
        """By trial."""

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

    def turn(self, job: str) -> int | None:
        """That of its first trial, if it has any."""
        return min((self._turns[trial] for trial in self.jobs[job].trials), default=None)

    def measure(self) -> None:
        """Goes over all unended jobs, since a new one lengthens the paths of those that it waits for."""
        successors = {job: self.successors(job) for job in self.unended}
        last_first = list(TopologicalSorter(successors).static_order())
        self._give_turns(last_first, successors)
        for job in last_first:
            longest = max((self.critical_path[later] for later in successors[job]), default=0)
            self.critical_path[job] = self.jobs[job].expected_seconds + longest
            own = frozenset(service.id for service in self.jobs[job].services)
            self.leads_to[job] = own.union(*(self.leads_to[later] for later in successors[job]))

    def _give_turns(self, last_first: list[str], successors: dict[str, list[str]]) -> None:
        """To new trials, after those that have one: the shortest, for an early score, and then from the longest down.

        Long trials that were left for last would end far apart. A chain along `after` counts as its longest trial.
        """
        lengths = {trial: 0.0 for job in self.unended for trial in self.jobs[job].trials}
        starts: dict[str, float] = defaultdict(float)
        for job in reversed(last_first):
            end = starts[job] + self.jobs[job].expected_seconds
            starts.update((later, max(starts[later], end)) for later in successors[job])
            lengths.update((trial, max(lengths[trial], end)) for trial in self.jobs[job].trials)
        chains = dict(lengths)
        for job in last_first:
            longest = max((chains[trial] for trial in self.jobs[job].trials), default=0)
            for earlier in self.waits_for(job):
                chains.update((trial, max(chains[trial], longest)) for trial in self.jobs[earlier].trials)
        new = sorted((trial for trial in lengths if trial not in self._turns), key=lengths.__getitem__)
        for trial in [*new[:1], *sorted(new[1:], key=lambda trial: -chains[trial])]:
            self._turns[trial] = len(self._turns)
