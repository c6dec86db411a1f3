"""Talks to Slurm's controller through its own commands. None of them needs accounting."""

import contextlib
import math
import os
import re
import subprocess
import time
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from orchestrator.errors import UsageError

_PATIENCE_SECONDS = 120
_FIELDS = (
    *("JobID", "State", "TimeLeft", "TimeLimit", "RestartCnt", "Requeue", "BatchFlag", "PreemptTime", "StartTime"),
    *("NodeList", "tres-per-node", "tres-per-job", "tres-per-task", "Reason", "Name"),
)
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
)
# A user's own defaults for these would filter or reword the answers.
_DEFAULTS = ("SQUEUE_", "SCANCEL_", "SLURM_TIME_FORMAT")


class SlurmError(UsageError):
    """One of Slurm's commands is missing, refused, or did not answer."""


@dataclass(frozen=True)
class JobState:
    id: str
    name: str
    state: str
    reason: str
    nodes: str
    starts_at: str | None
    seconds_left: float
    limit_seconds: float
    restarts: int
    can_requeue: bool
    is_preempted: bool
    has_gpus: bool
    asked_at: float = field(default_factory=time.monotonic, compare=False)

    @property
    def ends_at(self) -> float:
        """By the monotonic clock."""
        return self.asked_at + self.seconds_left

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def job_state(job: str, cluster: str | None = None, *, on_node: str | None = None) -> JobState | None:
    """None once Slurm has forgotten the job, some minutes after its end, or if it does not have `on_node`."""
    columns = ",".join(f"{name}:|" for name in _FIELDS)
    filters = [f"--jobs={job}", "--states=all", *([f"--nodelist={on_node}"] if on_node else [])]
    try:
        listing = run("squeue", "--noheader", *_of(cluster), *filters, f"--Format={columns}")
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    # The id of an array's last job also stands for all the others.
    for line in (line for line in listing.splitlines() if line.partition("|")[0].strip() == job):
        row = dict(zip(_FIELDS, map(str.strip, line.removesuffix("|").split("|", len(_FIELDS) - 1)), strict=True))
        return JobState(
            id=job,
            name=row["Name"],
            state=row["State"],
            reason=row["Reason"],
            nodes=row["NodeList"],
            starts_at=_if_known(row["StartTime"]),
            seconds_left=math.inf if row["TimeLeft"] in ("UNLIMITED", "NOT_SET") else seconds_in(row["TimeLeft"]) or 0,
            limit_seconds=seconds_in(row["TimeLimit"]) or math.inf,
            restarts=int(row["RestartCnt"]),
            can_requeue=row["Requeue"] == "1" and row["BatchFlag"] != "0",
            is_preempted=row["PreemptTime"][:1].isdigit(),
            has_gpus=any("gpu" in value for name, value in row.items() if name.startswith("tres")),
        )
    return None


def patient_job_state(job: str) -> JobState | None:
    """A busy controller turns callers away now and then."""
    for seconds in (1, 4):
        with contextlib.suppress(SlurmError):
            return job_state(job)
        time.sleep(seconds)
    return job_state(job)


def submit(options: list[str], script: str, environment: dict[str, str]) -> tuple[str, str | None]:
    """The job's id, and its cluster if that is not the local one."""
    answer = run("sbatch", "--parsable", *options, stdin=script, environment=environment)
    # A site's wrapper may say more.
    if not (found := re.search(r"^(\d+)(?:;(\S+))?$", answer, re.MULTILINE)):
        raise SlurmError(f"sbatch gave no job id, but: {answer.strip()}")
    return found[1], found[2]


def cancel(job: str, cluster: str | None = None) -> None:
    run("scancel", *_of(cluster), job)


def requeue(job: str) -> None:
    run("scontrol", "requeue", job)


def seconds_in(text: str) -> int | None:
    """Of a time as Slurm writes it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        return None
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def run(*argv: str, stdin: str = "", environment: dict[str, str] | None = None) -> str:
    environment = environment or {name: value for name, value in os.environ.items() if not name.startswith(_DEFAULTS)}
    try:
        process = subprocess.run(
            argv,
            input=stdin,
            env=environment,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=_PATIENCE_SECONDS,
            check=False,
            start_new_session=True,  # Out of Ctrl-C's reach.
        )
    except FileNotFoundError:
        raise SlurmError(f"There is no `{argv[0]}` on this machine. Run this on a login node of the cluster.") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"`{argv[0]}` did not answer in {_PATIENCE_SECONDS} s.") from None
    if process.returncode:
        raise SlurmError(process.stderr.strip() or f"`{argv[0]}` ended with code {process.returncode}.")
    return process.stdout


def _if_known(start: str) -> str | None:
    """Behind a job without a limit, Slurm names a day a year from now."""
    with contextlib.suppress(ValueError):
        return start if datetime.fromisoformat(start) - datetime.now() < timedelta(days=300) else None
    return None


def _of(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []
