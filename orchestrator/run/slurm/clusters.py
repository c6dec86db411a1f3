"""The cluster of a sweep with `cluster=slurm`: as it is asked for on a login node, and as it is in the job."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import replace

from orchestrator.errors import UsageError
from orchestrator.plan import allocation
from orchestrator.plan.checks import Hardware
from orchestrator.plan.resources import ClusterSettings
from orchestrator.plan.slurm import SlurmSettings
from orchestrator.run.cluster import messages
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.scheduling.placement import Demand, Machine
from orchestrator.run.slurm.step import Step, forget_tasks
from orchestrator.slurm_commands import JobState
from orchestrator.store.layout import SweepPaths

_JOIN_SECONDS = 180


class RequestedCluster(Cluster):
    """Planning asks it what the job will have."""

    def __init__(self, settings: ClusterSettings, sweep: SweepPaths, slurm: SlurmSettings) -> None:
        super().__init__(settings, sweep)
        self.slurm = slurm
        self.gpus = slurm.gpus if settings.gpus is None else settings.gpus
        self.least_cpus: int | None = None
        """Where the settings do not say how many CPUs a node has, what the stages need is asked for."""

    @property
    def embedded(self) -> bool:
        return False

    def hardware(self) -> Hardware:
        return Hardware([], self.gpus if self.slurm.nodes == 1 else 0, self.settings.gpu_memory)

    def has_gpus(self) -> bool:
        return self.gpus > 0

    def connect(self, give_up: Callable[[], bool] = lambda: False) -> None:
        raise UsageError("With cluster=slurm nothing runs on this machine. Launch again to submit a job.")

    def known_machines(self) -> list[Machine]:
        return [machine for machine in super().known_machines() if machine.amounts["CPU"] < math.inf]

    def _possible_machines(self, demand: Demand) -> list[Machine] | None:
        settings, slurm = self.settings, self.slurm
        cpus = settings.cpus or (None if slurm.has_whole_nodes else slurm.cpus or self.least_cpus)
        memory = settings.memory or (slurm.memory or 0) * allocation.MEBIBYTE
        amounts = {"CPU": cpus or math.inf, "GPU": self.gpus, "memory": memory or math.inf}
        # Only a node can tell what kind its cards are.
        kinds = {f"accelerator_type:{r.accelerator}": 1 for r in demand.requests() if r.accelerator and self.gpus}
        cards = (settings.gpu_memory or 0,) * self.gpus
        return [Machine(str(n), "the job's node", amounts | kinds, cards) for n in range(slurm.nodes)]


class SpanningCluster(Cluster):
    """A head with no CPUs beside the driver, which may be on a login node, and a Ray node on each of the job's."""

    def __init__(self, settings: ClusterSettings, sweep: SweepPaths, job: JobState, *, requeues: bool) -> None:
        super().__init__(settings, sweep)
        self._job, self._requeues = job, requeues
        self._step: Step | None = None

    @property
    def embedded(self) -> bool:
        return False

    def has_gpus(self) -> bool:
        if self.settings.gpus is not None:
            return self.settings.gpus > 0
        return self._job.has_gpus or allocation.granted_gpus() > 0

    def connect(self, give_up: Callable[[], bool] = lambda: False) -> None:
        if self.connected:
            return
        if os.environ.get("RAY_AUTH_MODE", "token").lower() != "token":
            raise UsageError("Across nodes, anyone on the cluster could use a Ray with no token. Unset RAY_AUTH_MODE.")
        try:
            self._span(time.monotonic() + _JOIN_SECONDS, give_up)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._step:
            self._step.dismiss()
        super().close()
        if self._step:
            self._step.wait()
        self._step = None

    def _span(self, deadline: float, give_up: Callable[[], bool]) -> None:
        self.close()
        rescues = self._requeues and self._job.can_requeue and allocation.is_batch_script()
        self._step = step = Step(self.settings, self._log, rescues=rescues)
        address = step.launching_address(lambda: give_up() or time.monotonic() > deadline)
        answer = self._start(replace(self.settings, address=address, cpus=0, autoscale=False), give_up, step.invite)
        if isinstance(answer, messages.Refused):
            raise UsageError(f"Cannot start Ray in Slurm job {self._job.id}: {answer.message}")
        self.dashboard, self.machines = answer.dashboard, answer.machines
        while len(self.machines) < allocation.granted_nodes():
            for update in self.receive(0.1):
                if isinstance(update, messages.MachinesChanged) and update.problems:
                    rule = "Every node needs the root, the launch folder and the interpreter at the same paths."
                    raise UsageError(f"In Slurm job {self._job.id}, {'; '.join(update.problems)}. {rule}")
            if not self.connected or step.has_failed() or give_up() or time.monotonic() > deadline:
                joined = f"{len(self.machines)} of the {allocation.granted_nodes()} nodes"
                raise UsageError(f"Ray started on only {joined} of Slurm job {self._job.id}. {step.last_words()}")


def cluster_in(job: JobState, settings: ClusterSettings, sweep: SweepPaths, *, requeues: bool) -> Cluster:
    forget_tasks()
    if allocation.granted_nodes() > 1 or not allocation.is_on_node():
        return SpanningCluster(settings, sweep, job, requeues=requeues)
    gpus = allocation.granted_gpus() if settings.gpus is None else settings.gpus
    return Cluster(allocation.within_grant(replace(settings, gpus=gpus)), sweep)
