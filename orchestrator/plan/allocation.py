"""What Slurm has given the job that this process runs in, on this node."""

import os
from dataclasses import replace

from orchestrator.plan.resources import ClusterSettings

MEBIBYTE = 1 << 20


def current_job() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or None


def is_on_node() -> bool:
    """The shell of `salloc` may be on the login node."""
    return bool(current_job() and granted_cpus())


def is_batch_script() -> bool:
    """Not a shell that was opened in someone's batch job, which a requeue would not run again."""
    return os.environ.get("ENVIRONMENT") == "BATCH"


def within_grant(settings: ClusterSettings) -> ClusterSettings:
    """An embedded Ray would otherwise take the whole machine for its own."""
    if not is_on_node():
        return settings
    return replace(settings, cpus=settings.cpus or granted_cpus(), memory=settings.memory or granted_memory())


def granted_cpus() -> int | None:
    return _count("SLURM_CPUS_ON_NODE")


def granted_memory() -> int | None:
    """None if the job has all of it, or Slurm does not count memory."""
    if not is_on_node():
        return None
    by_cpu = (_count("SLURM_MEM_PER_CPU") or 0) * (granted_cpus() or 0)
    by_gpu = (_count("SLURM_MEM_PER_GPU") or 0) * granted_gpus()
    return (_count("SLURM_MEM_PER_NODE") or by_gpu or by_cpu) * MEBIBYTE or None


def granted_gpus() -> int:
    """Slurm before 21.08 gives only their names."""
    names = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    return _count("SLURM_GPUS_ON_NODE") or (len(names.split(",")) if names else 0)


def granted_nodes() -> int:
    return _count("SLURM_JOB_NUM_NODES") or 1


def _count(variable: str) -> int | None:
    return int(text) if (text := os.environ.get(variable, "")).isdigit() else None
