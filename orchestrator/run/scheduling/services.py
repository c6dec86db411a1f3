"""Which services are up and for whom, whether another may start, and which must make room."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from orchestrator.run.scheduling.placement import Capacities, Demand, Placement, Proposal, Service, propose, take

# Idle for this long, a service has cost more than starting it again would.
LEAST_IDLE_SECONDS, _IDLE_STARTS = 60, 2


@dataclass
class ServiceRun:
    placement: Placement
    started_at: float
    start_seconds: float | None = None
    """None until it is ready."""
    users: set[str] = field(default_factory=set)
    """Those that run, or hold their resources while they wait for it."""
    idle_since: float = 0
    retired: bool = False
    """It takes no new user."""
    stopping: bool = False


class Services:
    def __init__(self, unused: Callable[[], Capacities]) -> None:
        """`unused` gives the machines with nothing of this sweep's on them."""
        self.runs: dict[Service, ServiceRun] = {}
        self._wanted_by: dict[Service, dict[str, Demand]] = defaultdict(dict)
        self._unused = unused

    def want(self, job: str, demand: Demand) -> None:
        for service in demand.services:
            self._wanted_by[service][job] = demand

    def unwant(self, job: str, demand: Demand) -> None:
        for service in demand.services:
            self._wanted_by[service].pop(job, None)

    def release(self, job: str, now: float) -> None:
        for run in self.runs.values():
            if job in run.users:
                run.users.remove(job)
                run.idle_since = now

    def up(self, without: Collection[Service] = ()) -> dict[Service, Placement]:
        return {s: run.placement for s, run in self.runs.items() if not run.stopping and s not in without}

    def are_ready(self, demand: Demand) -> bool:
        return all(self.runs[service].start_seconds is not None for service in demand.services)

    def is_between_runs(self, demand: Demand) -> bool:
        """One of its services has to end before it can be started anew."""
        return any(service in self.runs and self.runs[service].retired for service in demand.services)

    def likeness(self, demand: Demand) -> object:
        """Equal for demands that fit alike. Services that have not started differ only in their size."""
        return demand.sizes(), *(service for service in demand.services if service in self.runs)

    def unneeded(self) -> list[Service]:
        idle = (service for service in self.up() if not self.runs[service].users)
        return [service for service in idle if self.runs[service].retired or not self._wanted_by[service]]

    def room_beside(self, up: dict[Service, Placement]) -> Capacities:
        """What is free once all stages have ended."""
        return take(self._unused(), ((service.resources, placement) for service, placement in up.items()))

    def admits(self, proposal: Proposal, up: dict[Service, Placement]) -> bool:
        """Whether the new services leave room for every user of those that are up."""
        if not (proposal.services and up):
            return True
        then = up | proposal.services
        before, after = self.room_beside(up), self.room_beside(then)
        demands = {demand for service in up for demand in self._wanted_by[service].values()}
        return all(propose(demand, after, then) or not propose(demand, before, up) for demand in demands)

    def in_the_way(
        self, waiting: Sequence[Demand], free: Callable[[Collection[Service]], Capacities], now: float, *, stalled: bool
    ) -> list[Service]:
        """The idle services to stop, so that a waiting stage can start. `free` is what is free without some of them.

        `stalled` says that no stage runs, so that nothing else will ever make room.
        """
        if not waiting or any(run.stopping for run in self.runs.values()):
            return []
        awaited = {service for demand in waiting for service in demand.services}
        idle = [
            service
            for service, run in self.runs.items()
            if stalled or not (run.users or service in awaited or now - run.idle_since < _patience(run))
        ]
        idle.sort(key=lambda service: -len(self._wanted_by[service]))

        def fits(demand: Demand, without: Iterable[Service]) -> bool:
            proposal = propose(demand, free(gone := set(without)), up := self.up(gone))
            return proposal is not None and self.admits(proposal, up)

        for demand in waiting if idle else ():
            doomed = [service for service in idle if service not in demand.services]
            if not self.is_between_runs(demand) and fits(demand, doomed) and not fits(demand, ()):
                for service in list(doomed):
                    if fits(demand, set(doomed) - {service}):
                        doomed.remove(service)
                return doomed
        # A stage's own services may be badly placed for it, or another sweep may be waiting for what they hold.
        return idle if stalled else []


def _patience(run: ServiceRun) -> float:
    return max(LEAST_IDLE_SECONDS, _IDLE_STARTS * (run.start_seconds or 0))
