"""The attempts that have been handed to Ray, until it is known how each one ended."""

import contextlib
import pickle
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from orchestrator.records import LockNote
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.cluster.messages import Abort, MachinesChanged, RelayEnded, Submit, TaskLost, TaskReturned, Update
from orchestrator.run.guard.command import Command, Outcome
from orchestrator.run.guard.diagnosis import HOST_MEMORY, LOST, Diagnosis
from orchestrator.run.keys.graph import Node
from orchestrator.run.scheduling.placement import Placement
from orchestrator.run.scheduling.protocol import FinalState
from orchestrator.store.coordination import Lock, is_held, read_note, request_stop
from orchestrator.store.history import recorded_end
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.receipts import Receipt, fence, read_verdict

_ABORT_AFTER_SECONDS = 1.0
_MOST_FAILED_STARTS = 3
_SILENCE_SECONDS = 10.0


class ResultLocks:
    """Tells who is making a result, and fences an attempt whose guard has died or gone silent."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._last_seen: dict[Path, tuple[LockNote, float]] = {}

    def holder(self, result: ResultId, sweep: str) -> LockNote | None:
        """The lock note of the guard that is making it. `sweep` is the one that asks, and has no live attempt there.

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
        is_silent = self._is_silent(path, note)
        owner = note.get("sweep", sweep)
        abandoned = owner == sweep or not is_held(self._root.sweep(owner).lock)
        if abandoned and is_silent:
            fence(self._root, result)
            return None
        return note

    def is_ending(self, command: Command) -> bool:
        """Whether the guard of a lost attempt is still at work. A service has no result to fence."""
        if command.service:
            return is_held(command.lock) and not self._is_silent(command.lock, read_note(command.lock) or {})
        holder = self.holder(command.result, command.attempt.sweep)
        return holder is not None and holder.get("marker", command.marker) == command.marker

    def _is_silent(self, path: Path, note: LockNote) -> bool:
        if path not in self._last_seen or self._last_seen[path][0] != note:
            self._last_seen[path] = (note, time.monotonic())
        return time.monotonic() - self._last_seen[path][1] > _SILENCE_SECONDS


@dataclass
class RunningAttempt:
    node: Node
    command: Command
    placement: Placement
    submitted_at: float
    stopped_at: float | None = None
    lost: Diagnosis | None = None

    def guard_note(self) -> LockNote | None:
        """What its guard wrote on the result's lock. None before it has started, and after it has ended."""
        note = read_note(self.command.lock)
        return note if note and note["marker"] == self.command.marker else None


class RunningAttempts:
    def __init__(self, cluster: Cluster, locks: ResultLocks) -> None:
        self.by_job: dict[str, RunningAttempt] = {}
        self._failed_starts: Counter[ResultId] = Counter()
        self._cluster = cluster
        self._locks = locks

    def submit(self, node: Node, command: Command, placement: Placement) -> None:
        self.by_job[node.id] = RunningAttempt(node, command, placement, time.monotonic())
        trials = "sweep" if node.spec.scope == "sweep" else node.trials[0]
        if node.spec.scope == "trial" and len(node.trials) > 1:
            trials += f" +{len(node.trials) - 1}"
        name, payload = f"{command.attempt.sweep}/{trials}/{node.spec.name}", pickle.dumps(command)
        request = replace(node.spec.resources, gpus=command.attempt.gpu_share or 0, gpu_memory=0)
        is_pinned = bool(node.spec.resources.gpu_memory or command.service or command.services)
        self._cluster.send(
            Submit(command.marker, name, request, placement.machine, is_pinned, str(command.log), payload)
        )

    def stop(self, job: str, kind: FinalState | Literal["kill", "done", "service_lost"]) -> None:
        attempt = self.by_job[job]
        attempt.stopped_at = time.monotonic()
        try:
            request_stop(attempt.command.segment, attempt.command.marker, kind)
        except OSError:
            self._cluster.send(Abort(attempt.command.marker))  # Its guard stops it when Ray kills its worker.

    def outcomes(self, updates: list[Update]) -> Iterator[tuple[RunningAttempt, Outcome]]:
        """The attempts that have ended. Call it even without updates: lost attempts are polled here."""
        jobs = {attempt.command.marker: job for job, attempt in self.by_job.items()}
        for item in updates:
            match item:
                case TaskReturned(marker, payload) if marker in jobs:
                    yield self.by_job.pop(jobs.pop(marker)), pickle.loads(payload)
                case TaskLost(marker, detail, out_of_memory) if marker in jobs:
                    kind = Diagnosis("oom", detail, HOST_MEMORY) if out_of_memory else _lost(detail)
                    self._give_up(self.by_job[jobs[marker]], kind)
                case MachinesChanged(machines):
                    # Ray never resolves a task whose node froze.
                    alive = {machine.id for machine in machines}
                    for attempt in self.by_job.values():
                        if (attempt.guard_note() or {}).get("node", attempt.placement.machine) not in alive:
                            self._give_up(attempt, _lost("Its node died or stopped answering."))
                case RelayEnded():
                    for attempt in self.by_job.values():
                        self._give_up(attempt, _lost("Ray died."))
        for attempt in list(self.by_job.values()):
            overdue = attempt.stopped_at and time.monotonic() - attempt.stopped_at > _ABORT_AFTER_SECONDS
            if overdue and not attempt.lost and not attempt.command.log.exists():
                self._give_up(attempt, _lost("It was stopped before Ray had started it."))
            if attempt.lost and (outcome := self._outcome_of_lost(attempt, attempt.lost)):
                yield self.by_job.pop(attempt.node.id), outcome

    def _give_up(self, attempt: RunningAttempt, diagnosis: Diagnosis) -> None:
        if attempt.lost is None:
            attempt.lost = diagnosis.for_stage(attempt.command.result.stage)
            with contextlib.suppress(OSError):
                request_stop(attempt.command.segment, attempt.command.marker, "worker_lost")
            self._cluster.send(Abort(attempt.command.marker))

    def _outcome_of_lost(self, attempt: RunningAttempt, lost: Diagnosis) -> Outcome | None:
        """None while its guard is still stopping it: until then it keeps its resources, and it may yet succeed."""
        command = attempt.command
        if self._locks.is_ending(command):
            return None
        ended = recorded_end(command.root, command.segment, command.attempt)
        verdict = ended and read_verdict(command.root, ResultId.parse(ended.result))
        if ended and ended.reason is None and isinstance(verdict, Receipt):
            return verdict
        if ended and (ended.reason or ended.service):
            return replace(ended, **asdict(lost)) if ended.reason == "worker_lost" else ended
        if not command.log.exists():
            # It never started, so it costs no retry, unless nothing ever starts.
            self._failed_starts[command.result] += 1
            if attempt.stopped_at or self._failed_starts[command.result] <= _MOST_FAILED_STARTS:
                return "withdrawn"
        host = (attempt.guard_note() or {}).get("host")
        return replace(command.attempt, finished_at=time.time(), host=host, **asdict(lost))


def _lost(detail: str) -> Diagnosis:
    return Diagnosis("worker_lost", detail, LOST)
