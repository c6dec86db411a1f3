"""Follows a sweep's Slurm job from a login node, and cancels it from there."""

import codecs
import contextlib
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from orchestrator import slurm_commands
from orchestrator.cli.terminal import Place, Terminal
from orchestrator.errors import UsageError
from orchestrator.records import FinalStatus
from orchestrator.slurm_commands import SlurmError
from orchestrator.store.coordination import Lock, is_held, request_cancel
from orchestrator.store.layout import Root, SweepPaths
from orchestrator.store.manifest import is_starting
from orchestrator.store.submissions import Submission, forget_state, job_words, live_job, read_submission, state_of

_POLL_SECONDS = 0.25
# Its driver's node may have died with the lock, which a file server can count for a long while.
_TRUST_SECONDS = 120


def print_commands(terminal: Terminal, place: Place) -> None:
    for verb, *more in (("status", "--watch"), ("logs", "--follow"), ("cancel",)):
        terminal.line(f"    {place.command(verb, *more)}")


def cancel_queued(root: Root, sweep: SweepPaths, trials: list[str] | None) -> bool:
    """False if a driver has the sweep, or no job waits for it. None stands for all trials."""
    from orchestrator.run.slurm.submitting import end_without_driver

    if (lock := Lock.acquire(sweep.lock, patience=0.2)) is None:
        return False
    with lock:
        lock.write_note({"starting": True})
        if (live := live_job(sweep)) is None:
            return False
        submission = live[0]
        if trials is None:
            slurm_commands.cancel(submission.job, submission.cluster)
            end_without_driver(root, sweep, submission, "cancelled", f"Slurm job {submission.job} was cancelled.")
        else:
            submission.cancelled = sorted({*submission.cancelled, *trials})
            submission.write(sweep)
    return True


class Follower:
    """Prints the job's output, and why it waits. Ctrl-C cancels it; to lose the terminal or the login node does not."""

    def __init__(self, root: Root, sweep: SweepPaths, submission: Submission, place: Place) -> None:
        self._root, self._sweep, self._place = root, sweep, place
        self._job, self._cluster = submission.job, submission.cluster
        self._terminal = Terminal()
        self._output = _Tail(sweep.job_log(self._job))
        self._interrupts = 0
        self._leaves = False
        self._cancelled_segment: int | None = None
        self._is_waiting = False
        self._said: str | None = None

    def follow(self) -> FinalStatus:
        with self._handling_signals():
            trusted_until, was_driven = 0.0, False
            while not self._leaves and self._interrupts < 2:
                submission = read_submission(self._sweep)
                self._print_output()
                if submission is None or submission.job != self._job:
                    raise UsageError(f"{self._sweep.name} no longer belongs to Slurm job {self._job}.")
                if submission.outcome:
                    return self._ended(submission)
                if self._interrupts:
                    self._cancel()
                if (is_driven := is_held(self._sweep.lock)) != was_driven:
                    was_driven = is_driven
                    forget_state(submission)
                if not is_driven or time.monotonic() > trusted_until:
                    trusted_until = time.monotonic() + _TRUST_SECONDS
                    if status := self._ask_slurm(submission):
                        return status
                time.sleep(_POLL_SECONDS)
        if self._interrupts:
            slurm_commands.cancel(self._job, self._cluster)
        else:
            self._terminal.line(f"Slurm job {self._job} goes on.")
            print_commands(self._terminal, self._place)
        raise KeyboardInterrupt

    def _print_output(self) -> None:
        for line in self._output.new_lines():
            self._is_waiting = False
            self._terminal.line(line)

    def _ended(self, submission: Submission) -> FinalStatus:
        assert submission.outcome
        if submission.error:
            raise UsageError(f"Slurm job {self._job} could not run the sweep: {submission.error}")
        if submission.outcome == "cancelled" and (self._is_waiting or not self._output.path.exists()):
            self._say(f"Slurm job {self._job} was cancelled.")
        return submission.outcome

    def _ask_slurm(self, submission: Submission) -> FinalStatus | None:
        from orchestrator.run.slurm.submitting import end_without_driver

        try:
            state = state_of(submission)
        except SlurmError as error:
            self._say(f"Slurm does not answer, and will be asked again: {error}")
            return None
        words = job_words(self._job, state)
        if state and not state.has_ended:
            self._is_waiting = state.state == "PENDING"
            # A run after the first announces itself.
            if state.state != "COMPLETING" and not (state.state == "RUNNING" and state.restarts):
                self._say(words, about=f"{state.state} {state.reason} {state.restarts}")
            return None
        if read_submission(self._sweep) != submission:
            return None
        self._print_output()
        status: FinalStatus = "cancelled" if state and state.state == "CANCELLED" else "failed"
        if status == "cancelled" and (lock := Lock.acquire(self._sweep.lock, patience=1)):
            with lock:
                if read_submission(self._sweep) == submission:
                    end_without_driver(self._root, self._sweep, submission, status, words)
        if status == "failed" and not self._output.path.exists():
            words += " It left no output: do the nodes see the root, and this Python, at the same paths?"
        self._say(words)
        self._terminal.line(f"To finish it: {self._place.command('rerun')}")
        return status

    def _cancel(self) -> None:
        if not is_held(self._sweep.lock):
            cancel_queued(self._root, self._sweep, None)
        elif not is_starting(self._sweep) and (last := self._sweep.segments()[-1]).number != self._cancelled_segment:
            self._cancelled_segment = last.number
            request_cancel(last, None)

    def _say(self, words: str, about: str | None = None) -> None:
        if (about or words) != self._said:
            self._said = about or words
            self._terminal.line(words)

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[None]:
        def hear(number: int, _: object) -> None:
            # The Python API passes its caller's interrupt on as SIGTERM.
            if number == signal.SIGINT or Terminal.is_relayed:
                self._interrupts += 1
            else:
                self._leaves = True

        before = {number: signal.signal(number, hear) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class _Tail:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset, self._unended = 0, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def new_lines(self) -> list[str]:
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except OSError:
            return []
        self._offset += len(data)
        *lines, self._unended = (self._unended + self._decoder.decode(data)).split("\n")
        return lines
