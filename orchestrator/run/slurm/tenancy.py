"""A launch inside a Slurm job: the one that was submitted for the sweep, or the user's own."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, Self

from orchestrator.errors import UsageError
from orchestrator.plan.allocation import current_job, granted_cpus
from orchestrator.plan.resources import ClusterSettings
from orchestrator.plan.slurm import SlurmSettings
from orchestrator.records import FinalStatus, Manifest
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.keys.graph import Graph
from orchestrator.run.recording.recorder import Observer
from orchestrator.run.slurm.clusters import cluster_in
from orchestrator.run.slurm.pausing import PausingRecorder
from orchestrator.run.slurm.watch import JobWatch
from orchestrator.slurm_commands import JobState, patient_job_state
from orchestrator.store.layout import SweepPaths
from orchestrator.store.submissions import Submission, open_submission


class Tenancy:
    def __init__(self, job: JobState, slurm: SlurmSettings, sweep: SweepPaths) -> None:
        self._job, self._slurm, self._sweep = job, slurm, sweep
        found = open_submission(sweep)
        self.has_record = found is not None and found.job == job.id
        self.record = found if found and self.has_record else Submission(job.id, job.name)
        self._opened: tuple[PausingRecorder, JobWatch] | None = None

    @classmethod
    def of_this_process(cls, slurm: SlurmSettings, sweep: SweepPaths) -> Self | None:
        if (job := current_job()) is None:
            return None
        if (state := patient_job_state(job)) is None or state.has_ended:
            raise UsageError(f"SLURM_JOB_ID is {job}, but that job has ended. Launch from a shell that is outside it.")
        return cls(state, slurm, sweep)

    def cluster(self, settings: ClusterSettings) -> Cluster:
        if self.record.script and settings.gpus is None:  # A whole node may bring GPUs that the plan did not count on.
            settings = replace(settings, gpus=self._slurm.gpus)
        return cluster_in(self._job, settings, self._sweep, requeues=self._slurm.requeues)

    def notices(self) -> Iterator[str]:
        if self._job.restarts:
            yield f"Slurm job {self._job.id} was requeued. Its run {self._job.restarts + 1} is on {self._job.nodes}."
        if self.record.script:
            if (given := granted_cpus() or 0) < (self.record.cpus or 0):
                yield f"Slurm gave {given} of the {self.record.cpus} CPUs on a node. Set cluster.slurm.cpus_per_node."
            return
        slurm = self._slurm
        unused = [name for name in type(slurm).model_fields if name in slurm.model_fields_set - {"lead", "options"}]
        unused += [f"options.{name}" for name in slurm.options if name != "requeue"]
        rest = f" These settings of cluster.slurm do not apply: {', '.join(unused)}." if unused else ""
        yield f"This is inside Slurm job {self._job.id}, so the sweep runs there, on {self._job.nodes}.{rest}"

    def open(self, graph: Graph, cluster: Cluster, observer: Observer) -> tuple[PausingRecorder, JobWatch]:
        recorder = PausingRecorder(graph, observer)
        recorder.open()
        self._opened = recorder, JobWatch(self._job, self._slurm, self.record, graph, cluster, recorder)
        return self._opened

    def close(
        self, whole: FinalStatus, asked_for: FinalStatus, *, is_searching: bool
    ) -> tuple[Manifest, FinalStatus | Literal["requeued"]]:
        assert self._opened
        recorder, watch = self._opened
        status = watch.finish(is_searching=is_searching)
        if status == "requeued":
            return recorder.leave_queued(), status
        self.record.outcome = status or asked_for
        return recorder.close(status or whole), self.record.outcome

    def leave(self) -> None:
        """The outcome comes last, since whoever follows the job stops reading at it."""
        if self.record.outcome and self._sweep.submission.exists():
            self.record.write(self._sweep)
