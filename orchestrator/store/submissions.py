"""`slurm.json`: the Slurm job that runs a sweep, and what one run of that job leaves for the next."""

import contextlib
import os
import time
from dataclasses import asdict, dataclass, field, fields

from orchestrator.errors import UsageError
from orchestrator.records import FinalStatus, Manifest
from orchestrator.slurm_commands import JobState, SlurmError, job_state
from orchestrator.store.documents import read_document, replace_document
from orchestrator.store.layout import SweepPaths

_LEAST_SECONDS, _MOST_SECONDS = 2.0, 30.0
_answers: dict[tuple[str, str | None], tuple[float, float, JobState | SlurmError | None]] = {}
"""By job: when this process first asked, until when the last answer holds, and that answer."""


@dataclass
class Submission:
    """Only the holder of the sweep's lock writes it."""

    job: str
    name: str
    """The job's. Slurm uses an id again, after a long while or a loss of its state."""
    cluster: str | None = None
    script: str | None = None
    """None for a user's own batch job, which has a record only once it has been requeued."""
    cpus: int | None = None
    """The least that each node has, if the stages' needs decided it."""
    lead: float = 0
    """How many seconds ahead of the limit Slurm was asked to warn."""
    left_out: list[str] = field(default_factory=list)
    """The trials that `rerun --trial` did not ask for."""
    cancelled: list[str] = field(default_factory=list)
    marks: dict[str, float] = field(default_factory=dict)
    """The furthest that any run has come. With the next two, it tells whether a run has made progress."""
    files: list[str] = field(default_factory=list)
    doubtful_runs: int = 0
    outcome: FinalStatus | None = None
    """Once the job has no more to do."""
    error: str | None = None
    """Why it could not run."""

    def write(self, sweep: SweepPaths) -> None:
        replace_document(sweep.submission, asdict(self), durable=True, indent=2)


def read_submission(sweep: SweepPaths) -> Submission | None:
    with contextlib.suppress(OSError):  # This gets past a network filesystem's memory of the file.
        os.listdir(sweep.folder)  # noqa: PTH208
    if (document := read_document(sweep.submission)) is None and not sweep.submission.exists():
        return None
    if document is None or not {"job", "name"} <= document.keys():
        raise UsageError(f"{sweep.submission} is damaged. Cancel the sweep's Slurm job if it has one, and delete it.")
    return Submission(**{each.name: document[each.name] for each in fields(Submission) if each.name in document})


def open_submission(sweep: SweepPaths) -> Submission | None:
    """One whose job has not reported an end."""
    submission = read_submission(sweep)
    return submission if submission and submission.outcome is None else None


def state_of(submission: Submission, *, fresh: bool = False) -> JobState | None:
    """Everyone shares the controller, so the longer a process has been watching, the longer it keeps an answer."""
    key, now = (submission.job, submission.cluster), time.monotonic()
    first, until, answer = _answers.get(key, (now, now, None))
    if fresh or now >= until:
        try:
            answer = job_state(*key)
        except SlurmError as error:
            answer = error
        _answers[key] = first, time.monotonic() + min(_LEAST_SECONDS + (now - first) / 10, _MOST_SECONDS), answer
    if isinstance(answer, SlurmError):
        raise SlurmError(str(answer))
    return answer if answer and answer.name == submission.name else None


def forget_state(submission: Submission) -> None:
    """When it is known to have changed."""
    _answers.pop((submission.job, submission.cluster), None)


def live_job(sweep: SweepPaths) -> tuple[Submission, JobState] | None:
    """The job that is running the sweep, or is going to."""
    if (submission := open_submission(sweep)) is None:
        return None
    try:
        state = state_of(submission, fresh=True)
    except SlurmError as error:
        raise UsageError(
            f"{sweep.name} was given to Slurm job {submission.job}, and Slurm cannot be asked about it: {error}\n"
            f"If that job is gone, delete {sweep.submission}."
        ) from None
    return (submission, state) if state and not state.has_ended else None


def job_words(job: str, state: JobState | None) -> str:
    """Of a job in which no driver is at work."""
    if state is None or state.has_ended:
        return f"Slurm job {job} ended{f' ({state.state})' if state else ''} before the sweep did."
    if state.state == "PENDING":
        reason = "" if state.reason == "None" else f": {state.reason}"
        start = f" Slurm expects it to start at {state.starts_at}." if state.starts_at else ""
        return f"Slurm job {job} is queued{' again' * bool(state.restarts)}{reason}.{start}"
    if state.state == "RUNNING":
        return f"Slurm job {job} is running on {state.nodes}."
    return f"Slurm job {job} is {state.state.lower()}."


def tunnel_words(dashboard: str, node: str, login: str | None) -> str:
    """It listens only on its node's loopback."""
    port, jump = dashboard.rpartition(":")[2], f"-J {login} " if login and login != node else ""
    return f"To reach it from your own machine: ssh -N -L {port}:127.0.0.1:{port} {jump}{node}"


def with_job(sweep: SweepPaths, manifest: Manifest) -> Manifest:
    """A sweep without a driver is not interrupted while its job waits for nodes."""
    if manifest["status"] != "interrupted" or (submission := open_submission(sweep)) is None:
        return manifest
    try:
        state = state_of(submission)
        words, waits = job_words(submission.job, state), state is not None and not state.has_ended
    except SlurmError as error:
        words, waits = f"Slurm cannot be asked about job {submission.job}: {error}", True
    if not waits and (log := sweep.job_log(submission.job)).exists():
        words += f" Its output is in {log}."
    cancelled = [f"Cancelled, and left out of the job: {', '.join(submission.cancelled)}."] * bool(submission.cancelled)
    notices = [*manifest["notices"], *cancelled, words]
    return {**manifest, "status": "queued" if waits else "interrupted", "notices": notices}
