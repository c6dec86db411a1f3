"""The batch script that is submitted for a sweep."""

import math
import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from orchestrator.plan.slurm import SlurmSettings
from orchestrator.plan.stage import StageSpec
from orchestrator.run.cluster.messages import PACKAGE_PARENT
from orchestrator.store.layout import Root, SweepPaths

# Beyond the stages' grace: to record the run, end Ray, and have a busy controller take the requeue.
_SPARE_SECONDS = 45
_MOST_SIGNAL_SECONDS = 65535


@dataclass(frozen=True)
class BatchScript:
    name: str
    options: list[str]
    text: str


def batch_script(slurm: SlurmSettings, root: Root, sweep: SweepPaths, cpus: int | None, lead: float) -> BatchScript:
    """`cpus` is the least that each node must have, where the settings do not say."""
    log = str(sweep.job_log("JOB").parent).replace("%", "%%") + f"/{sweep.job_log('%j').name}"
    given: dict[str, object] = {
        "job-name": sweep.name,
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time and f"{slurm.time // 60}:{slurm.time % 60:02}:00",
        "nodes": slurm.nodes,
        "ntasks-per-node": 1 if slurm.cpus_per_node else None,  # With it, --mincpus would only choose the nodes.
        "gpus-per-node": slurm.gpus_per_node if slurm.gpus else None,
        "cpus-per-task": slurm.cpus_per_node,
        "mincpus": cpus if cpus != 1 else None,
        "mem": None if slurm.memory is None else f"{slurm.memory}M",
        "signal": f"B:USR1@{min(math.ceil(lead), _MOST_SIGNAL_SECONDS)}",
        "requeue": True,
        "no-requeue": not slurm.requeues,
        "no-kill": slurm.nodes > 1,
        "export": "ALL",
        "output": log,
        "open-mode": "append",
        **slurm.options,
    }
    given = {name: value for name, value in given.items() if value is not None and value is not False}

    def options(quoted: bool) -> list[str]:
        values = ((name, value, shlex.quote(str(value)) if quoted else value) for name, value in given.items())
        return [f"--{name}" if value is True else f"--{name}={text}" for name, value, text in values]

    lines = [
        "#!/bin/sh",
        *(f"#SBATCH {option}" for option in options(quoted=True)),
        "trap '' USR1",
        f"cd {shlex.quote(PACKAGE_PARENT)} || exit",
        "exec " + shlex.join([sys.executable, "-u", "-m", "orchestrator.cli.job", str(root.folder), sweep.name]),
    ]
    return BatchScript(str(given["job-name"]), options(quoted=False), "\n".join(lines) + "\n")


def longest_grace(stages: Iterable[StageSpec]) -> float:
    """A service is stopped only after its users."""
    return max((s.grace + max((service.grace for service in s.services), default=0) for s in stages), default=0)


def lead_seconds(slurm: SlurmSettings, grace: float, limit_seconds: float) -> float:
    """How long before the time limit the stages are stopped."""
    return min(grace + _SPARE_SECONDS, limit_seconds / 4) if slurm.lead is None else slurm.lead


def cpus_needed(stages: Iterable[StageSpec], gpus: int) -> int:
    """So that any stage can run on a node, and no GPU idles for want of a CPU."""
    needs = [1.0]
    for stage in stages:
        requests = [stage.resources, *(service.resources for service in stage.services)]
        cards = sum(request.gpus for request in requests)
        needs.append(sum(request.cpus for request in requests) * (max(gpus // cards, 1) if cards else 1))
    return math.ceil(max(needs))
