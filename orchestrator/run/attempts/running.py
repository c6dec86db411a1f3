"""The attempts that have been handed to Ray, until it is known how each one ended."""

import contextlib
import pickle
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Literal

from orchestrator.records import LockNote
from orchestrator.run.attempts.locks import ResultLocks
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.cluster.messages import (
    Abort,
    MachinesChanged,
    RelayEnded,
    Submit,
    SubmitTogether,
    TaskLost,
    TaskReturned,
    Update,
)
from orchestrator.run.guard.command import Command, Outcome
from orchestrator.run.guard.diagnosis import HOST_MEMORY, LOST, Diagnosis
from orchestrator.run.guard.parts import of_part, part_rows
from orchestrator.run.guard.supervision import CANCELLED
from orchestrator.run.keys.graph import Node
from orchestrator.run.scheduling.placement import Placement
from orchestrator.run.scheduling.protocol import FinalState
from orchestrator.store.coordination import read_note, request_stop
from orchestrator.store.history import recorded_end
from orchestrator.store.layout import ResultId
from orchestrator.store.receipts import Attempt, Receipt, read_verdict

_ABORT_AFTER_SECONDS = 1.0
_MOST_FAILED_STARTS = 3


@dataclass
class RunningAttempt:
    node: Node
    command: Command
    """Of its first part, if it has several."""
    placement: Placement
    submitted_at: float
    unreturned: list[Command]
    stopped_at: float | None = None
    is_cancelled: bool = False
    lost: Diagnosis | None = None

    def guard_note(self, part: Command | None = None) -> LockNote | None:
        """What its guard wrote on its lock. None before it has started, and after it has ended."""
        note = read_note((part or self.command).lock)
        return note if note and note["marker"] == self.command.marker else None

    def machine_of(self, part: Command) -> str:
        """Ray may have chosen another than the scheduler did."""
        return (self.guard_note(part) or {}).get("node", self.placement.parts[part.rank].machine)


class RunningAttempts:
    def __init__(self, cluster: Cluster, locks: ResultLocks) -> None:
        self.by_job: dict[str, RunningAttempt] = {}
        self._failed_starts: Counter[ResultId] = Counter()
        self._cluster = cluster
        self._locks = locks

    def submit(self, node: Node, commands: list[Command], placement: Placement) -> None:
        """`commands` has one for each of its nodes."""
        command = commands[0]
        self.by_job[node.id] = RunningAttempt(node, command, placement, time.monotonic(), commands)
        trials = "sweep" if node.spec.scope == "sweep" else node.trials[0]
        if node.spec.scope == "trial" and len(node.trials) > 1:
            trials += f" +{len(node.trials) - 1}"
        name = f"{command.attempt.sweep}/{trials}/{node.spec.name}"
        share = max(part.share for part in placement.parts) if node.spec.resources.gpu_memory else None
        request = replace(node.spec.resources, gpus=share or node.spec.resources.gpus, gpu_memory=0)
        is_pinned = bool(node.spec.resources.gpu_memory or command.service or command.services)
        tasks = [
            Submit(part.task_id, name, request, place.machine, is_pinned, str(part.log), pickle.dumps(part))
            for part, place in zip(commands, placement.parts, strict=True)
        ]
        self._cluster.send(SubmitTogether(tasks) if tasks[1:] else tasks[0])

    def stop(self, job: str, kind: FinalState | Literal["kill", "done", "service_lost"]) -> None:
        attempt = self.by_job[job]
        attempt.stopped_at = time.monotonic()
        attempt.is_cancelled |= kind == "cancelled"
        try:
            request_stop(attempt.command.segment, attempt.command.marker, kind)
        except OSError:
            self._abort(attempt)

    def outcomes(self, updates: list[Update]) -> Iterator[tuple[RunningAttempt, Outcome]]:
        """The attempts that have ended. Call it even without updates: lost attempts are polled here."""
        tasks = {part.task_id: (attempt, part) for attempt in self.by_job.values() for part in attempt.unreturned}
        for item in updates:
            match item:
                case TaskReturned(task, payload) if task in tasks:
                    attempt, part = tasks.pop(task)
                    if outcome := self._returned(attempt, part, pickle.loads(payload)):
                        tasks = {task: pair for task, pair in tasks.items() if pair[0] is not attempt}
                        yield self._ended(attempt, outcome)
                case TaskLost(task, detail, out_of_memory) if task in tasks:
                    attempt, part = tasks[task]
                    kind = Diagnosis("oom", detail, HOST_MEMORY) if out_of_memory else _lost(detail)
                    self._give_up(attempt, kind, part)
                case MachinesChanged(machines):
                    # Ray never resolves a task whose node froze.
                    alive = {machine.id for machine in machines}
                    for attempt, part in tasks.values():
                        if attempt.machine_of(part) not in alive:
                            self._give_up(attempt, _lost("Its node died or stopped answering."), part)
                case RelayEnded():
                    for attempt in self.by_job.values():
                        self._give_up(attempt, _lost("Ray died."))
        for attempt in list(self.by_job.values()):
            overdue = attempt.stopped_at and time.monotonic() - attempt.stopped_at > _ABORT_AFTER_SECONDS
            if overdue and not attempt.lost and not attempt.command.log.exists():
                self._give_up(attempt, _lost("It was stopped before Ray had started it."))
            if attempt.lost and (outcome := self._outcome_of_lost(attempt, attempt.lost)):
                yield self._ended(attempt, outcome)

    def _returned(self, attempt: RunningAttempt, part: Command, outcome: Outcome) -> Outcome | None:
        """That of the whole attempt, once it is known. The first part speaks for all, unless one has been lost."""
        attempt.unreturned = [other for other in attempt.unreturned if other is not part]
        if part.rank and isinstance(outcome, Attempt) and outcome.returncode is None:
            self._give_up(attempt, _lost(str(outcome.error_message)), part)
        return None if part.rank or (part.nodes > 1 and attempt.lost) else outcome

    def _ended(self, attempt: RunningAttempt, outcome: Outcome) -> tuple[RunningAttempt, Outcome]:
        if attempt.command.nodes > 1:
            attempt.command.mailbox.remove()
        # The signal that ends a job may reach a guard before the driver's request does.
        if (
            attempt.is_cancelled
            and isinstance(outcome, Attempt)
            and outcome.reason == "worker_lost"
            and outcome.returncode is not None
        ):
            outcome = replace(outcome, **asdict(CANCELLED))
        return self.by_job.pop(attempt.node.id), outcome

    def _give_up(self, attempt: RunningAttempt, diagnosis: Diagnosis, part: Command | None = None) -> None:
        """`part` is the one that it befell."""
        if attempt.lost is None:
            if part and part.nodes > 1:
                diagnosis = of_part(part.rank, part_rows(part)[part.rank]["host"], diagnosis)
            attempt.lost = diagnosis.for_stage(attempt.command.result.stage)
            with contextlib.suppress(OSError):
                request_stop(attempt.command.segment, attempt.command.marker, "worker_lost")
            self._abort(attempt)

    def _abort(self, attempt: RunningAttempt) -> None:
        """A guard stops its command when Ray kills its worker."""
        for part in attempt.command.parts():
            self._cluster.send(Abort(part.task_id))

    def _outcome_of_lost(self, attempt: RunningAttempt, lost: Diagnosis) -> Outcome | None:
        """None while a guard is still stopping it: until then it keeps its resources, and it may yet succeed."""
        command = attempt.command
        if self._locks.is_ending(command):
            return None
        ended = recorded_end(command.root, command.segment, command.attempt)
        verdict = ended and read_verdict(command.root, ResultId.parse(ended.result))
        if ended and ended.reason is None and isinstance(verdict, Receipt):
            return verdict
        if ended and (ended.reason or ended.service):
            return replace(ended, **asdict(lost)) if ended.reason == "worker_lost" else ended
        if not any(part.log.exists() for part in command.parts()):
            # It never started, so it costs no retry, unless nothing ever starts.
            self._failed_starts[command.result] += 1
            if attempt.stopped_at or self._failed_starts[command.result] <= _MOST_FAILED_STARTS:
                return "withdrawn"
        host = (attempt.guard_note() or {}).get("host")
        return replace(command.attempt, finished_at=time.time(), host=host, parts=part_rows(command), **asdict(lost))


def _lost(detail: str) -> Diagnosis:
    return Diagnosis("worker_lost", detail, LOST)
