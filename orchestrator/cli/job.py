"""What a submitted batch script runs: `python -m orchestrator.cli.job ROOT NAME`."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

from orchestrator.cli.display import run_and_report
from orchestrator.cli.launch import EXIT_CODES
from orchestrator.cli.main import exit_code_of, set_up_interpreter
from orchestrator.errors import UsageError
from orchestrator.plan.allocation import current_job
from orchestrator.redaction import redacted
from orchestrator.run.launch import Launch
from orchestrator.run.recording.notifier import Notifier
from orchestrator.run.rerun import RerunRequest
from orchestrator.run.slurm.submitting import end_without_driver
from orchestrator.store.coordination import Lock
from orchestrator.store.layout import Root
from orchestrator.store.submissions import open_submission

# An `add` may be planning, or a file server may still count the lock of a run whose node died.
_LOCK_SECONDS = 900
_SYNC_SECONDS = 2


def run_job(root: Root, name: str) -> int:
    sweep = root.sweep(name)
    if not sweep.folder.is_dir():
        raise UsageError(f"This node does not see {sweep.folder}. The root must be on storage that all nodes share.")
    if (lock := Lock.acquire(sweep.lock, patience=_LOCK_SECONDS)) is None:
        raise UsageError(f"{sweep.lock} has been held by another process for {_LOCK_SECONDS} s.")
    with lock:
        lock.write_note({"starting": True})
        if (submission := open_submission(sweep)) is None or submission.job != current_job():
            raise UsageError(f"{sweep.name} no longer waits for this job. To run it, use `rerun`.")
        launch: Launch | None = None
        try:
            request = RerunRequest.continuing(root, sweep.name, submission)
            typed = os.environ.get("OLDPWD", "/")  # As it was before the script's `cd`, for `${oc.env:PWD}`.
            os.environ["PWD"] = typed if os.path.realpath(typed) == str(Path.cwd()) else str(Path.cwd())
            with request.launch() as launch:
                if launch.sweep != sweep:
                    raise UsageError(f"sweep.name was {name} at the launch, and is {launch.sweep.name} in the job.")
                launch.adopt(lock)
                graph = request.graph(launch)
                status, _ = run_and_report(launch, graph, request.command_line, Path.cwd(), detach=False)
                _sync_output()
        except UsageError as error:
            submission.error = redacted(str(error))
            why = f"Slurm job {submission.job} could not run the sweep: {submission.error}"
            manifest = end_without_driver(root, sweep, submission, "failed", why)
            recipients = launch.steering.planner.settings.notify if launch else ()
            Notifier(recipients, root, sweep.name, print).sweep_ended("failed", manifest)
            raise
    return EXIT_CODES[status]


def _sync_output() -> None:
    with contextlib.suppress(OSError):
        os.fsync(sys.stdout.fileno())


def _keep_output_synced() -> None:
    """The launch follows this from another machine, which sees only what has reached the file server."""
    while True:
        time.sleep(_SYNC_SECONDS)
        _sync_output()


if __name__ == "__main__":
    set_up_interpreter()
    threading.Thread(target=_keep_output_synced, daemon=True).start()
    sys.exit(exit_code_of(lambda: run_job(Root.at(sys.argv[1]), sys.argv[2])))
