"""Watches a running command, and ends it and all that it started."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable

import psutil

from orchestrator.run.guard.command import Command
from orchestrator.run.guard.diagnosis import LOST, Diagnosis, service_lost
from orchestrator.run.guard.preloading import ForkServers
from orchestrator.run.guard.processes import adopt_orphans, descendants, reap, signal_all
from orchestrator.store.coordination import stops_requested

_POLL_SECONDS = 0.1
_SIGNAL_SECONDS = 1.0
CANCELLED = Diagnosis("cancelled", "It was cancelled.", "It was stopped on request. A rerun resumes from its files.")
_PRUNED = Diagnosis("pruned", "It was pruned.", "Other trials did better. With sweep.prune=null it resumes.")
WORKER_LOST = Diagnosis("worker_lost", "Its Ray worker, its node or the driver died.", LOST)
NO_LONGER_NEEDED = Diagnosis("cancelled", "No stage needs it now.", "")
ANOTHER_PART_FAILED = Diagnosis("cancelled", "It was stopped, since another part had failed.", "")
_UNWELL = Diagnosis("worker_lost", "It stopped answering.", "See its log for why it no longer answered `ready`.")


class Supervisor:
    def __init__(self, ray_worker: int) -> None:
        """`ray_worker` is a descriptor that turns readable, while a command runs, only when that worker is gone."""
        self.terminated = False
        self.fork_servers = ForkServers()
        self._ray_worker = ray_worker
        self._signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "terminated", True))
        # Ray blocks SIGINT, and commands would inherit that.
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        adopt_orphans()

    def wait(self, seconds: float | None, *, for_ray_worker: bool = True) -> bool:
        """Until a signal comes or the Ray worker's descriptor is readable. True in the latter case."""
        readable, _, _ = select.select(
            [self._signals, *([self._ray_worker] if for_ray_worker else [])], [], [], seconds
        )
        if self._signals in readable:
            os.read(self._signals, 4096)
        return self._ray_worker in readable

    def stop_wanted(self, command: Command) -> Diagnosis | None:
        requests = stops_requested(command.segment, command.marker)
        if "pruned" in requests:
            return _PRUNED
        if "done" in requests:
            return NO_LONGER_NEEDED
        if requests & {"cancelled", "kill"}:
            return CANCELLED
        if requests & {"unwell", "service_lost"}:
            return _UNWELL if command.service else service_lost()
        if "part_failed" in requests:
            return ANOTHER_PART_FAILED
        return WORKER_LOST if requests or self.terminated or self.wait(0) else None

    def supervise(
        self,
        command: Command,
        pid: int,
        meanwhile: Callable[[], Diagnosis | None],
        stopping: Callable[[Diagnosis], None],
    ) -> tuple[int, Diagnosis | None]:
        """Wait for the command. Its return code, and why it was stopped if it was. None of its processes is left.

        `stopping` is told why before the grace begins.
        """
        timeouts = _Timeouts(command)
        try:
            while True:
                stop = self.stop_wanted(command) or timeouts.exceeded() or meanwhile()
                # Asked after the stop, so that a command that has already ended by itself keeps its outcome.
                if (returncode := reap()[0].get(pid)) is not None:
                    return returncode, self.stop_wanted(command) if self._was_signalled_too() else None
                if stop:
                    stopping(stop)
                    return self._end_all(command, pid)[pid], stop
                self.wait(_POLL_SECONDS)
        finally:
            self._end_all(command, pid)

    def _was_signalled_too(self) -> bool:
        """Then the command may have ended on that signal. Slurm signals a job's processes one after another."""
        deadline = time.monotonic() + _SIGNAL_SECONDS * ("SLURM_JOB_ID" in os.environ)
        while not self.terminated and (left := deadline - time.monotonic()) > 0:
            self.wait(left, for_ray_worker=False)
        return self.terminated

    def _end_all(self, command: Command, pid: int) -> dict[int, int]:
        returncodes, any_left = self._reap()
        if any_left:
            signal_all(self._its_processes(), signal.SIGTERM, signal.SIGCONT)
        deadline = time.monotonic() + command.grace
        while any_left:
            if time.monotonic() >= deadline or "kill" in stops_requested(command.segment, command.marker):
                signal_all(self._its_processes(), signal.SIGKILL)
            self.wait(_POLL_SECONDS, for_ray_worker=False)
            ended, any_left = self._reap()
            returncodes.update(ended)
        # Where orphans cannot be adopted, the process group is all that there is to go by.
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        return returncodes

    def _reap(self) -> tuple[dict[int, int], bool]:
        ended, any_left = reap()
        if not (any_left and (servers := self.fork_servers.pids())):
            return ended, any_left
        # Only reaping takes a child away, so none of the command's can be overlooked.
        return ended, any(child.pid not in servers for child in psutil.Process().children())

    def _its_processes(self) -> list[psutil.Process]:
        servers = self.fork_servers.pids()
        return [process for process in descendants() if process.pid not in servers]


class _Timeouts:
    def __init__(self, command: Command) -> None:
        self._command = command
        self._started = self._last_output = time.monotonic()
        self._sizes: list[int] = []
        # On several nodes, often only one part prints.
        self._outputs = [*(part.log for part in command.parts()), command.metrics]

    def exceeded(self) -> Diagnosis | None:
        command, now = self._command, time.monotonic()
        if command.timeout and now - self._started > command.timeout:
            analysis = (
                "It reached its timeout. A rerun resumes from its files; stages.{stage}.timeout=TIME allows more."
            )
            return Diagnosis("timeout", f"It ran for more than {command.timeout:g} s.", analysis)
        if not command.idle_timeout:
            return None
        sizes = []
        for path in self._outputs:
            with contextlib.suppress(OSError):
                sizes.append(path.stat().st_size)
        if sizes != self._sizes:
            self._sizes, self._last_output = sizes, now
        if now - self._last_output > command.idle_timeout:
            analysis = "It probably hangs. If it is only quiet, rerun with stages.{stage}.idle_timeout=TIME."
            return Diagnosis("timeout", f"It printed nothing for {command.idle_timeout:g} s.", analysis)
        return None
