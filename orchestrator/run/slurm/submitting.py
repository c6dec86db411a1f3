"""What a launch on a login node does in place of running its sweep, and how that is taken back."""

import contextlib
import math
import os
import time
from collections.abc import Iterator

from orchestrator import slurm_commands
from orchestrator.errors import UsageError, printable
from orchestrator.formatting import duration
from orchestrator.plan.stage import StageSpec
from orchestrator.records import UNSETTLED, FinalStatus, Manifest
from orchestrator.run.keys.graph import Graph
from orchestrator.run.slurm.clusters import RequestedCluster
from orchestrator.run.slurm.script import BatchScript, batch_script, cpus_needed, lead_seconds, longest_grace
from orchestrator.store.catalog import update_catalog
from orchestrator.store.history import History, Journal
from orchestrator.store.layout import Root, SweepPaths
from orchestrator.store.manifest import project, write_manifest
from orchestrator.store.submissions import Submission

# These describe this machine or another job, or would make sbatch do something else.
_NOT_PASSED_ON = (
    *("CUDA_VISIBLE_DEVICES", "SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_ERROR", "SLURMD_"),
    *(f"SLURM_{start}" for start in ("JOB", "STEP", "MEM_", "GPUS", "CPU", "NTASKS", "TRES_", "RESTART_")),
)


class JobRequest:
    """The job for a graph's work."""

    def __init__(self, cluster: RequestedCluster, graph: Graph, stages: list[StageSpec]) -> None:
        self._cluster, self._graph, self._stages = cluster, graph, stages
        slurm, history = cluster.slurm, graph.history
        if not (slurm.cpus or slurm.has_whole_nodes):
            cluster.least_cpus = cluster.settings.cpus or cpus_needed(stages, cluster.gpus)
        self._limit = slurm.time * 60 if slurm.time else math.inf
        self._grace = longest_grace(stages)
        self._lead = lead_seconds(slurm, self._grace, self._limit)
        self.script: BatchScript = batch_script(slurm, history.root, history.sweep, cluster.least_cpus, self._lead)

    def refuse_impossible(self, least_cpus: int | None = None) -> None:
        """`least_cpus` is what a job that was submitted earlier has asked for."""
        self._cluster.least_cpus = least_cpus or self._cluster.least_cpus
        folder = str(self._graph.history.sweep.folder)
        if "\\" in folder or printable(folder) != folder:
            raise UsageError(f"Slurm cannot write to {folder}, with a backslash or a control character in it.")
        if self._lead >= self._limit:
            raise UsageError(f"cluster.slurm.lead is {duration(self._lead)}, which leaves nothing of the time limit.")
        for stage in self._stages:
            if not stage.from_folder and (nodes := stage.resources.nodes) > self._cluster.slurm.nodes:
                raise UsageError(f"{stage.place} needs more nodes than the job has. Set cluster.slurm.nodes={nodes}.")
        try:
            self._cluster.refuse_impossible(self._stages)
        except UsageError as error:
            remedy = "The job's size is cluster.slurm.nodes, gpus_per_node, cpus_per_node and memory."
            raise UsageError(f"{error} {remedy}") from None

    def notices(self) -> Iterator[str]:
        slurm = self._cluster.slurm
        if self._lead < self._grace:
            yield (
                f"Stages are stopped {duration(self._lead)} ahead of the time limit, but may take "
                f"{duration(self._grace)} to save. Raise cluster.slurm.time, or set cluster.slurm.lead."
            )
        has_memory = slurm.memory is not None or not slurm.options.keys().isdisjoint(("mem-per-cpu", "mem-per-gpu"))
        if not has_memory and (most := max((stage.resources.memory for stage in self._stages), default=0)):
            yield (
                f"A stage needs {most / 1e9:.3g} GB of memory, and the job gets the cluster's default. "
                "If that is less, set cluster.slurm.memory."
            )

    @contextlib.contextmanager
    def submitted(self) -> Iterator[Submission]:
        """Takes the job back if the sweep cannot be recorded."""
        sweep, script = self._graph.history.sweep, self.script
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_PASSED_ON)}
        try:
            # The options are given here too, since SBATCH_ variables would beat the script's.
            job, cluster = slurm_commands.submit(script.options, script.text, environment)
        except slurm_commands.SlurmError as error:
            raise UsageError(f"The job was not submitted. {error}\n`plan` shows its script.") from None
        graph = self._graph
        left_out = [t.id for t in graph.plan.trials if t.id not in graph.selected and t.id not in graph.pruned]
        submission = Submission(job, script.name, cluster, script.text, self._cluster.least_cpus, self._lead, left_out)
        try:
            submission.write(sweep)
            yield submission
        except BaseException:
            slurm_commands.cancel(job, cluster)
            raise


def end_without_driver(
    root: Root, sweep: SweepPaths, submission: Submission, status: FinalStatus, why: str
) -> Manifest:
    """For the holder of the sweep's lock, when the job has ended or will not run it."""
    history = History.load(root, sweep.name)
    segment = history.segments[-1]
    if segment.status == "running":
        journal = Journal(segment)
        with contextlib.suppress(FileNotFoundError), segment.paths.journal.open("rb+") as file:
            file.truncate(file.read().rfind(b"\n") + 1)  # A killed driver may have torn its last line.
        for name, entry in list(segment.stages.items()):
            if entry["state"] in UNSETTLED:
                journal.add({"event": "stage", "id": name, "entry": {"state": "cancelled"}})
        for name, entry in list(segment.services.items()):
            if entry["state"] in UNSETTLED:
                journal.add({"event": "service", "id": name, "entry": {"state": "cancelled", "address": None}})
        journal.add({"event": "notice", "text": why})
        journal.add({"event": "finished", "status": status, "at": time.time()})
        journal.flush(durable=True)
    write_manifest(sweep, manifest := project(history))
    update_catalog(root, manifest)
    submission.outcome = status
    submission.write(sweep)
    return manifest
