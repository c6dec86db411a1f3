"""Stops a driver ahead of its job's end, and decides whether the sweep goes on in another run of the job."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from typing import Literal, Unpack

from orchestrator import slurm_commands
from orchestrator.formatting import duration
from orchestrator.plan import allocation
from orchestrator.plan.slurm import SlurmSettings
from orchestrator.records import Manifest, StageEntry
from orchestrator.run.cancellation import Cancellation
from orchestrator.run.cluster.client import Cluster, least_demand
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.recording.recorder import Observer, Recorder, Transition
from orchestrator.run.slurm.progress import progress_of
from orchestrator.run.slurm.script import lead_seconds, longest_grace
from orchestrator.slurm_commands import JobState, SlurmError
from orchestrator.store.coordination import take_cancel_requests
from orchestrator.store.submissions import Submission

_Cause = Literal["limit", "preempted", "signal", "nodes"]
_CAUSES: dict[_Cause, str] = {
    "limit": "is near its time limit",
    "preempted": "is being preempted",
    "signal": "got SIGUSR1",
    "nodes": "has lost nodes that the remaining stages need",
}
_MOST_DOUBTFUL_RUNS = 3
# Slurm sends its warning up to a minute early.
_EARLY_SECONDS = 90
_REQUEUE_TRIES, _RETRY_SECONDS = 4, 3


class PausingRecorder(Recorder):
    """A stage that is stopped only until the job's next run is not cancelled."""

    def __init__(self, graph: Graph, observer: Observer) -> None:
        super().__init__(graph, observer)
        self.paused: list[Node] = []
        self.is_pausing = False

    def update(self, node: Node, transition: Transition | None = None, **entry: Unpack[StageEntry]) -> None:
        if self.is_pausing and entry.get("state") == "cancelled":
            self.paused.append(node)
            entry["state"] = "pending"
            transition = "stopped" if self.segment.stages[node.id].get("log") else None
        super().update(node, transition, **entry)

    def leave_queued(self) -> Manifest:
        """The segment stays unfinished, and nobody is told that the sweep has ended."""
        self.segment.status = "queued"
        manifest = self.refresh(dict, now=True)
        assert manifest is not None
        self.update_catalog(manifest)
        return manifest


class JobWatch(Cancellation):
    def __init__(
        self,
        job: JobState,
        slurm: SlurmSettings,
        record: Submission,
        graph: Graph,
        cluster: Cluster,
        to: PausingRecorder,
    ) -> None:
        super().__init__(to.segment.paths, to.tell)
        self.trials.update(record.cancelled)
        self._job, self._record, self._graph, self._cluster, self._recorder = job, record, graph, cluster, to
        self._may_requeue = slurm.requeues and job.can_requeue and allocation.is_batch_script()
        self._is_terminated = self._is_warned = self._has_heard_sigterm = False
        self._cause: _Cause | None = None
        self._is_requeued: bool | None = None
        """None until that has been decided."""
        self._job = job = self._ask() or job  # Ray's start has taken some of the time.
        self._has_whole_run = job.seconds_left > job.limit_seconds / 2
        grace = longest_grace(node.spec for node in graph.to_run())
        self._lead = lead_seconds(slurm, grace, job.limit_seconds)
        self._due = time.monotonic() + job.seconds_left - self._lead
        at_start = progress_of(graph.history.root, to.segment.stages.values())
        record.marks, record.files = at_start.furthest(record.marks), [*record.files, at_start.files]

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        with super().handling_signals():
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_terminated", True))
            before = signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "_is_warned", True))
            try:
                yield
            finally:
                signal.signal(signal.SIGUSR1, before)

    def poll(self) -> bool:
        was_stopping = self.whole_sweep
        if self._is_terminated and not self._has_heard_sigterm:
            self._has_heard_sigterm = True
            self._hear_sigterm()
        elif not self.whole_sweep:
            self._look_ahead()
        requests = take_cancel_requests(self._segment)
        if trials := [trial for trials in requests for trial in trials or ()]:
            self.trials.update(trials)
            self._record.cancelled = sorted(self.trials)
            self._save()
        if (self.interrupts or None in requests) and (self.pausing or not self.whole_sweep):
            self._cancel()
        return bool(requests) or self.whole_sweep != was_stopping

    def finish(self, *, is_searching: bool) -> Literal["requeued", "failed", "cancelled"] | None:
        """Once all stages have stopped. None unless a pause has left work undone."""
        if self._cause is None:
            return None
        halving = self._recorder.segment.header.get("halving")
        has_rounds_left = halving and len(halving["rounds"]) < len(halving["budgets"])
        if not (self._recorder.paused or is_searching or has_rounds_left):
            return None
        self.poll()
        if self.pausing:
            self._recorder.refresh(dict, now=True)
            return "requeued" if self._decide() else "failed"
        for node in self._recorder.paused:
            self._recorder.update(node, state="cancelled")
        return "cancelled"

    def _look_ahead(self) -> None:
        if self._is_warned or time.monotonic() >= self._due:
            was_warned, self._is_warned = self._is_warned, False
            # The limit may have been raised, or cut by a preemption.
            job = self._ask()
            left = job.seconds_left if job else 0
            self._due = time.monotonic() + left - self._lead
            if job and job.is_preempted:
                self._pause("preempted")
            elif left <= self._lead + 1:
                self._pause("limit")
            elif was_warned and left > self._lead + _EARLY_SECONDS:
                self._pause("signal")
        elif self._lacks_nodes():
            job = self._ask()
            self._pause("preempted" if job and job.is_preempted else "nodes")

    def _lacks_nodes(self) -> bool:
        """Whatever can still run on the other nodes does so first."""
        cluster, entries = self._cluster, self._recorder.segment.stages
        if cluster.embedded or len(cluster.machines) >= allocation.granted_nodes():
            return False
        if any(entry["state"] == "running" for entry in entries.values()):
            return False
        queued = [node for node in self._graph.to_run() if entries[node.id]["state"] == "queued"]
        if not cluster.connected:
            return bool(queued) and self._may_requeue
        return bool(queued) and not any(cluster.could_ever_run(least_demand(node.spec)) for node in queued)

    def _hear_sigterm(self) -> None:
        """It is the same signal for scancel, the limit, a preemption and a requeue. Only the controller can tell."""
        if self._is_requeued is not None or (self.whole_sweep and not self.pausing):
            return
        job = self._ask()
        if job and (job.restarts > self._job.restarts or job.state.startswith(("PENDING", "REQUEUE"))):
            self._pause("preempted", "has been requeued by Slurm")
            self._is_requeued = True
        elif job and (job.reason == "TimeLimit" or job.state == "TIMEOUT" or job.is_preempted):
            self._pause("preempted" if job.is_preempted else "limit")
            if job.state != "RUNNING":  # SIGKILL may come before the stages have stopped.
                self._decide()
        else:
            self._cancel()

    def _pause(self, cause: _Cause, words: str | None = None) -> None:
        if not self.whole_sweep:
            self._cause, self.whole_sweep = cause, True
            self.pausing = self._recorder.is_pausing = True
            self._notify(f"Slurm job {self._job.id} {words or _CAUSES[cause]}. Running commands get their grace.")

    def _cancel(self) -> None:
        self.whole_sweep = True
        self.pausing = self._recorder.is_pausing = False
        self._notify("Cancelling. Running commands get their grace.")

    def _decide(self) -> bool:
        if self._is_requeued is None:
            why = self._why_not_again() or self._requeue()
            self._is_requeued = why is None
            self._recorder.notice(
                why or f"Slurm job {self._job.id} is requeued, and the sweep goes on in its next run."
            )
        return self._is_requeued

    def _why_not_again(self) -> str | None:
        assert self._cause is not None
        record, job = self._record, f"Slurm job {self._job.id}"
        if not self._may_requeue:
            return f"{job} {_CAUSES[self._cause]} and cannot be requeued, so the sweep stops here. Nothing is lost."
        now = progress_of(self._graph.history.root, self._recorder.segment.stages.values())
        progress = now.since(record.marks, record.files)
        record.marks, record.files = now.furthest(record.marks), [*record.files, now.files]
        record.doubtful_runs = 0 if progress == "sure" else record.doubtful_runs + 1
        if progress == "none" and self._cause == "limit" and self._has_whole_run:
            limit = duration(self._job.limit_seconds) if self._job.limit_seconds < math.inf else "its time"
            return (
                f"{job} made no progress in {limit}: no stage ended, and none came further than before. So it is not "
                "requeued. Raise cluster.slurm.time, or have the stage save on SIGTERM and go on from there."
            )
        if record.doubtful_runs >= _MOST_DOUBTFUL_RUNS:
            return (
                f"{job} made no progress that could be seen in {record.doubtful_runs} runs: no stage ended, and none "
                "showed a higher `step` in its metrics, or a checkpoint with a higher number. So it is not requeued."
            )
        return None

    def _requeue(self) -> str | None:
        """Returns what went wrong."""
        self._record.write(self._graph.history.sweep)
        for tries_left in reversed(range(_REQUEUE_TRIES)):
            try:
                slurm_commands.requeue(self._job.id)
                break
            except SlurmError as error:
                if (job := self._ask()) and job.restarts > self._job.restarts:
                    break
                if not tries_left:
                    return f"Slurm did not requeue job {self._job.id}, so the sweep stops here: {error}"
                time.sleep(_RETRY_SECONDS)
        return None

    def _save(self) -> None:
        if self._record.script:
            self._record.write(self._graph.history.sweep)

    def _ask(self) -> JobState | None:
        with contextlib.suppress(SlurmError):
            return slurm_commands.patient_job_state(self._job.id)
        return None
