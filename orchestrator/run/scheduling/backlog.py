"""The work that is left, and from it the soonest that the sweep can end."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestrator.plan.resources import Resources
from orchestrator.run.scheduling.jobs import Job
from orchestrator.run.scheduling.placement import Capacities

_MARGIN = 3
"""How many paths' worth of work is left to fill the other slots at the end. See `benchmarks.early_answers`."""
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Outlook:
    seconds: float = math.inf
    """The sweep takes at least this much longer."""
    tail: float = 0
    """The last part of that, in which the scarcest resource is no longer needed."""
    slots: Mapping[Resources, float] = field(default_factory=dict)
    """How many of each request can run at once."""

    def urgent_above(self, request: Resources, delay: float, turn: int) -> float:
        """A stage with a longer path might hold up the end, if it waited `delay` for the trial whose `turn` it is.

        Slots end together only if short stages are left for last, so there is a margin. It is not kept against the
        first trial in each slot, whose scores are worth the most.
        """
        slots = max(self.slots.get(request, 1), 1)
        margin = 0 if turn < slots else _MARGIN * (1 - 1 / slots)
        return (self.seconds - self.tail - delay) / (1 + margin) + self.tail + _ROUNDING


class Backlog:
    """Kept as a sum for each request, so that an outlook costs the same however many stages wait."""

    def __init__(self) -> None:
        self._unended: dict[str, Job] = {}
        self._seconds: dict[Resources, float] = defaultdict(float)
        self._tails: dict[Resources, float] = {}
        """The least that follows a stage with that request."""

    def put(self, job: Job, critical_path: float) -> None:
        self.remove(job.id)
        self._unended[job.id] = job
        self._seconds[job.resources] += job.expected_seconds
        tail = critical_path - job.expected_seconds
        self._tails[job.resources] = min(tail, self._tails.get(job.resources, tail))

    def remove(self, name: str) -> None:
        if job := self._unended.pop(name, None):
            self._seconds[job.resources] -= job.expected_seconds

    def outlook(self, running: Mapping[str, float], room: Capacities) -> Outlook:
        """`running` has the seconds that those stages have run. `room` is what is free without any stage."""
        work = dict(self._seconds)
        for name, seconds in running.items():
            job = self._unended[name]
            work[job.resources] -= min(seconds, job.expected_seconds)
        work = {request: seconds for request, seconds in work.items() if seconds > _ROUNDING}
        slots = {request: _slots(request, room) for request in work}
        # By resource, and by request too, since a card holds only one stage that takes 0.6 of it.
        busy: dict[str | Resources, float] = defaultdict(float)
        tails: dict[str | Resources, float] = {}
        for request in (request for request in work if slots[request]):
            shares: dict[str | Resources, float] = {request: 1 / slots[request]}
            for name in request.amounts():
                shares[name] = request.nodes / sum(capacity.times_over(request, name) for capacity in room.values())
            for bottleneck, share in shares.items():
                busy[bottleneck] += work[request] * share
                tails[bottleneck] = min(self._tails[request], tails.get(bottleneck, math.inf))
        seconds, tail = max(((busy[each] + tails[each], tails[each]) for each in busy), default=(0, 0))
        return Outlook(seconds, tail, slots)


def _slots(request: Resources, room: Capacities) -> float:
    """The parts of one stage need distinct nodes, so room beyond the others' on the roomiest may be of no use."""
    slots = sorted((capacity.slots_for(request) for capacity in room.values()), reverse=True)
    most = min(sum(slots[n:]) / (request.nodes - n) for n in range(request.nodes))
    return most if most == math.inf else math.floor(most)
