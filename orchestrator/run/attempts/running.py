"""The attempts that have been handed to Ray, until it is known how each one ended."""

import contextlib
import pickle
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from orchestrator.plan.resources import Resources
from orchestrator.records import Json
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.cluster.messages import Abort, Gone, Lost, MachinesChanged, News, Returned, Submit
from orchestrator.run.guard.command import ATTEMPT_VARIABLE, Command, Outcome
from orchestrator.run.guard.diagnosis import HOST_MEMORY, LOST, Diagnosis
from orchestrator.store.coordination import Lock, is_held, read_note, request_stop
from orchestrator.store.history import recorded_end
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.receipts import Receipt, fence, read_verdict

_ABORT_AFTER_SECONDS = 1.0
_MOST_FALSE_STARTS = 3


_SILENCE_SECONDS = 10.0


class Occupancy:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._last_seen: dict[ResultId, tuple[Json, float]] = {}

    def holder(self, result: ResultId, sweep: str) -> Json | None:
        """The note of whoever is at work on it. `sweep` is the one that asks, and has no live attempt there.

        None means that the result is finished, fenced or free to be made.
        """
        path = self._root.result_lock(result)
        if not path.exists():
            return None
        if lock := Lock.acquire(path):
            with lock:
                # A guard clears its note only once all of its processes are gone.
                if read_note(path):
                    fence(self._root, result)
            return None
        note = read_note(path) or {}
        if result not in self._last_seen or self._last_seen[result][0] != note:
            self._last_seen[result] = (note, time.monotonic())
        owner = note.get("sweep", sweep)
        abandoned = owner == sweep or not is_held(self._root.sweep(owner).lock)
        if abandoned and time.monotonic() - self._last_seen[result][1] > _SILENCE_SECONDS:
            fence(self._root, result)
            return None
        return note


@dataclass
class Flight:
    command: Command
    machine: str
    submitted_at: float
    stopped_at: float | None = None
    lost: Diagnosis | None = None

    def guard_note(self) -> Json | None:
        """Where it runs. None before it has started, and after it has ended."""
        note = read_note(self.command.root.result_lock(self.command.result))
        return note if note and note["marker"] == self.command.marker else None


class Flights:
    def __init__(self, cluster: Cluster, occupancy: Occupancy) -> None:
        self.by_job: dict[str, Flight] = {}
        self._jobs: dict[str, str] = {}
        self._false_starts: Counter[ResultId] = Counter()
        self._cluster = cluster
        self._occupancy = occupancy

    def launch(self, job: str, name: str, command: Command, resources: Resources, machine: str) -> None:
        self.by_job[job], self._jobs[command.marker] = Flight(command, machine, time.monotonic()), job
        marker = f"{ATTEMPT_VARIABLE}={command.marker}"
        payload = pickle.dumps(command)
        self._cluster.send(Submit(command.marker, name, resources, machine, str(command.log), marker, payload))

    def stop(self, job: str, kind: str = "cancelled") -> None:
        flight = self.by_job[job]
        flight.stopped_at = time.monotonic()
        try:
            request_stop(flight.command.segment, flight.command.marker, kind)
        except OSError:
            self._cluster.send(Abort(flight.command.marker))  # Its guard stops it when the worker dies.

    def outcomes(self, news: list[News]) -> Iterator[tuple[str, Command, Outcome]]:
        for item in news:
            match item:
                case Returned(marker, payload) if marker in self._jobs:
                    yield *self._land(marker), pickle.loads(payload)
                case Lost(marker, detail, out_of_memory) if marker in self._jobs:
                    kind = Diagnosis("oom", detail, HOST_MEMORY) if out_of_memory else _lost(detail)
                    self._give_up(self.by_job[self._jobs[marker]], kind)
                case MachinesChanged(machines):
                    # Ray never resolves a task whose node froze.
                    alive = {machine.id for machine in machines}
                    for flight in self.by_job.values():
                        if (flight.guard_note() or {}).get("node", flight.machine) not in alive:
                            self._give_up(flight, _lost("Its node died or stopped answering."))
                case Gone():
                    for flight in self.by_job.values():
                        self._give_up(flight, _lost("Ray died."))
        for flight in list(self.by_job.values()):
            overdue = flight.stopped_at and time.monotonic() - flight.stopped_at > _ABORT_AFTER_SECONDS
            if overdue and not flight.lost and not flight.command.log.exists():
                self._give_up(flight, _lost("It was stopped before Ray had started it."))
            if flight.lost and (outcome := self._end_of_lost(flight, flight.lost)):
                yield *self._land(flight.command.marker), outcome

    def _land(self, marker: str) -> tuple[str, Command]:
        job = self._jobs.pop(marker)
        return job, self.by_job.pop(job).command

    def _give_up(self, flight: Flight, diagnosis: Diagnosis) -> None:
        if flight.lost is None:
            flight.lost = diagnosis.for_stage(flight.command.result.stage)
            with contextlib.suppress(OSError):
                request_stop(flight.command.segment, flight.command.marker, "worker_lost")
            self._cluster.send(Abort(flight.command.marker))

    def _end_of_lost(self, flight: Flight, lost: Diagnosis) -> Outcome | None:
        """None while its guard is still stopping it: until then it keeps its resources, and it may yet succeed."""
        command = flight.command
        holder = self._occupancy.holder(command.result, command.attempt.sweep)
        if holder is not None and holder.get("marker", command.marker) == command.marker:
            return None
        ended = recorded_end(command.root, command.segment, command.attempt)
        verdict = ended and read_verdict(command.root, ResultId.parse(ended.result))
        if ended and ended.reason is None and isinstance(verdict, Receipt):
            return verdict
        if ended and ended.reason:
            return replace(ended, **asdict(lost)) if ended.reason == "worker_lost" else ended
        if not command.log.exists():
            # It never started, so it costs no retry, unless nothing ever starts.
            self._false_starts[command.result] += 1
            if flight.stopped_at or self._false_starts[command.result] <= _MOST_FALSE_STARTS:
                return "withdrawn"
        host = (flight.guard_note() or {}).get("host")
        return replace(command.attempt, finished_at=time.time(), host=host, **asdict(lost))


def _lost(detail: str) -> Diagnosis:
    return Diagnosis("worker_lost", detail, LOST)
