"""Runs the scheduler on a clock of its own, with every job taking just as long as it is expected to."""

import heapq
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.run.scheduling.jobs import Job, JobGraph
from orchestrator.run.scheduling.placement import Machine
from orchestrator.run.scheduling.protocol import (
    Action,
    CacheMiss,
    LookUp,
    ServiceEnded,
    ServiceReady,
    Start,
    StartService,
    StopService,
    Succeeded,
)
from orchestrator.run.scheduling.scheduler import Scheduler


@dataclass(frozen=True)
class Simulated:
    seconds: float
    gpu_seconds: float


def simulate(jobs: Sequence[Job], machines: Sequence[Machine]) -> Simulated | None:
    """None if some job never fits. A service is ready as soon as it starts."""
    scheduler, now, gpu_seconds = Scheduler(), 0.0, 0.0
    seconds = {job.id: job.expected_seconds for job in jobs}
    ends: list[tuple[float, str]] = []

    def perform(actions: list[Action]) -> bool:
        """Whether a service started or ended, which may let more start."""
        pending, has_news = deque(actions), False
        while pending:
            match pending.popleft():
                case LookUp(job):
                    pending += scheduler.handle(CacheMiss(job))
                case Start(job):
                    heapq.heappush(ends, (now + seconds[job], job))
                case StartService(service):
                    pending += scheduler.handle_service(ServiceReady(service))
                case StopService(service):
                    pending += scheduler.handle_service(ServiceEnded(service))
                    has_news = True
        return has_news

    perform(scheduler.add(jobs))
    while True:
        while perform(scheduler.advance(now, machines)):
            pass
        if not ends:
            return Simulated(now, gpu_seconds) if scheduler.idle else None
        end, job = heapq.heappop(ends)
        gpu_seconds += (end - now) * sum(placed.share * len(placed.gpus) for placed in scheduler.placements())
        now = end
        perform(scheduler.handle(Succeeded(job)))


def longest_path(jobs: Sequence[Job]) -> list[Job]:
    """Those that must run one after another, and take longest."""
    graph = JobGraph()
    for job in jobs:
        graph.add(job)
        graph.open(job.id)
    graph.measure()
    path, candidates = [], list(graph.unended)
    while candidates:
        path.append(graph.jobs[max(candidates, key=graph.critical_path.__getitem__)])
        candidates = graph.successors(path[-1].id)
    return path
