"""Stops a driver ahead of its job's end, and has the job requeued if the sweep should go on."""

import contextlib
import signal
import time
from collections.abc import Iterator
from typing import Literal

from orchestrator import slurm_commands
from orchestrator.plan import allocation
from orchestrator.plan.slurm import SlurmSettings
from orchestrator.run.cancellation import Cancellation
from orchestrator.run.cluster.client import Cluster, least_demand
from orchestrator.run.keys.graph import Graph
from orchestrator.run.slurm.pausing import PausingRecorder
from orchestrator.run.slurm.progress import Progress, note_start, progress_of, why_hopeless
from orchestrator.run.slurm.script import lead_seconds, longest_grace
from orchestrator.slurm_commands import JobState, SlurmError
from orchestrator.store.coordination import take_cancel_requests
from orchestrator.store.submissions import Submission

_Cause = Literal["limit", "preempted", "signal", "nodes", "requeued"]
_CAUSES: dict[_Cause, str] = {
    "limit": "is near its time limit",
    "preempted": "is being preempted",
    "signal": "got SIGUSR1",
    "nodes": "has lost nodes that the remaining stages need",
    "requeued": "is being stopped by Slurm",
}
# Slurm sends its warning up to a minute early.
_EARLY_SECONDS = 90
_REQUEUE_TRIES, _RETRY_SECONDS = 4, 3


class JobWatch(Cancellation):
    def __init__(
        self,
        job: JobState,
        slurm: SlurmSettings,
        record: Submission,
        graph: Graph,
        cluster: Cluster,
        recorder: PausingRecorder,
    ) -> None:
        super().__init__(recorder.segment.paths, recorder.tell)
        self._job, self._record, self._graph, self._cluster, self._recorder = job, record, graph, cluster, recorder
        self._may_requeue = slurm.requeues and job.can_requeue and allocation.is_batch_script()
        self._sigterm: Literal["received", "obeyed", "explained"] | None = None
        self._is_warned = False
        self._cause: _Cause | None = None
        self._is_requeued: bool | None = None
        """None until that has been decided."""
        self._lead = lead_seconds(slurm, longest_grace(node.spec for node in graph.to_run()), job.limit_seconds)
        self._due = 0.0
        note_start(record, self._progress())

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        with super().handling_signals():
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_sigterm", self._sigterm or "received"))
            before = signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "_is_warned", True))
            try:
                yield
            finally:
                signal.signal(signal.SIGUSR1, before)

    def poll(self) -> bool:
        before = self.whole_sweep, len(self.trials)
        if self._sigterm == "received":
            # The controller may be slow to say why, and SIGKILL follows soon. So the stages are stopped first.
            self._sigterm = "obeyed"
            if not self.whole_sweep:
                self.whole_sweep = self.pausing = self._recorder.is_pausing = True
        elif self._sigterm == "obeyed":
            self._sigterm = "explained"
            self._explain_sigterm()
        elif not self.whole_sweep:
            self._look_ahead()
        requests = take_cancel_requests(self._segment)
        if trials := [trial for trials in requests for trial in trials or ()]:
            self._record.cancelled = sorted({*self._record.cancelled, *trials})
            if self._record.script:
                self._record.write(self._graph.history.sweep)
        self.trials.update(self._record.cancelled)
        if self.interrupts or None in requests:
            self._cancel()
        return bool(requests) or before != (self.whole_sweep, len(self.trials))

    def finish(self, *, is_searching: bool) -> Literal["requeued", "failed"] | None:
        """Once all stages have stopped. None unless a pause has left work undone."""
        halving = self._recorder.segment.header.get("halving")
        has_rounds_left = halving and len(halving["rounds"]) < len(halving["budgets"])
        if not (self.pausing and (self._recorder.paused or is_searching or has_rounds_left)):
            return None
        self.poll()
        if self._sigterm == "obeyed":
            self.poll()
        if not self.pausing:
            return None
        self._recorder.refresh(dict, now=True)
        return "requeued" if self._decide() else "failed"

    def _look_ahead(self) -> None:
        if self._is_warned or time.monotonic() >= self._due:
            was_warned, self._is_warned = self._is_warned, False
            # The limit may have been raised, or cut by a preemption.
            job = self._ask()
            left = job.seconds_left if job else self._job.ends_at - time.monotonic()
            self._due = time.monotonic() + left - self._lead
            if job and job.is_preempted:
                self._pause("preempted")
            elif left <= self._lead + 1:
                self._pause("limit")
            elif was_warned and left > max(self._lead, self._record.lead) + _EARLY_SECONDS:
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

    def _explain_sigterm(self) -> None:
        """It is the same signal for scancel, the limit, a preemption and a requeue. Only the controller can tell."""
        if self._is_requeued is not None or not self.pausing:
            return
        job = self._ask()
        # If it does not answer, the sweep is left as a next run would need it.
        if job is None or job.restarts > self._job.restarts or job.state.startswith(("PENDING", "REQUEUE")):
            self._pause("requeued")
            self._is_requeued = True
        elif job.reason == "TimeLimit" or job.state == "TIMEOUT" or job.is_preempted:
            self._pause("preempted" if job.is_preempted else "limit")
            if job.state != "RUNNING":  # SIGKILL may come before the stages have stopped.
                self._decide()
        else:
            self._cancel()

    def _pause(self, cause: _Cause) -> None:
        self.whole_sweep = self.pausing = self._recorder.is_pausing = True
        if self._cause is None:
            self._cause = cause
            self._notify(f"Slurm job {self._job.id} {_CAUSES[cause]}. Running commands get their grace.")

    def _cancel(self) -> None:
        self.whole_sweep, self.pausing = True, False
        self._recorder.cancel_after_all()
        self._notify("Cancelling. Running commands get their grace.")

    def _decide(self) -> bool:
        if self._is_requeued is None:
            why = self._why_not_again() or self._requeue()
            self._is_requeued = why is None
            self._recorder.notice(f"Slurm job {self._job.id} {why or 'is requeued, and the sweep goes on from here.'}")
        return self._is_requeued

    def _why_not_again(self) -> str | None:
        assert self._cause is not None
        if not self._may_requeue:
            return (
                f"{_CAUSES[self._cause]} and cannot be requeued, so the sweep stops here. A rerun goes on from there."
            )
        # In a user's own script, other commands may have used most of the time.
        had_its_time = self._cause == "limit" and self._job.seconds_left > self._job.limit_seconds / 2
        return why_hopeless(self._record, self._progress(), had_its_time=had_its_time)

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
                    return f"could not be requeued, so the sweep stops here: {error}"
                time.sleep(_RETRY_SECONDS)
        return None

    def _progress(self) -> Progress:
        return progress_of(self._graph.history.root, self._recorder.segment.stages.values())

    def _ask(self) -> JobState | None:
        with contextlib.suppress(SlurmError):
            return slurm_commands.patient_job_state(self._job.id)
        return None
