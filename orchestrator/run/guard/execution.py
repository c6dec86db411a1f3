"""Starts a command's process, sees it to its end, and says how it went."""

import errno
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from orchestrator.run.guard.command import Command, command_environment, reserved_port
from orchestrator.run.guard.diagnosis import MISSING_PROGRAM, Diagnosis, diagnose_exit, last_lines
from orchestrator.run.guard.supervision import Supervisor
from orchestrator.run.guard.tracing import Trace
from orchestrator.store.coordination import Lock
from orchestrator.store.receipts import Attempt

_FULL_BELOW_BYTES = 1 << 20


class Execution:
    def __init__(self, command: Command, supervisor: Supervisor, record: Attempt) -> None:
        self.command = command
        self.record = record
        """Its `args` are what runs."""
        self._supervisor = supervisor

    def run(
        self, lock: Lock, trace: Trace, more: dict[str, str], meanwhile: Callable[[], Diagnosis | None]
    ) -> Diagnosis | None:
        """None if it exited 0 by itself. `more` are further variables, and `meanwhile` may give a cause to stop it."""
        self.record = replace(self.record, started_at=time.time())
        started = time.monotonic()
        returncode, failure = self._run(lock, trace, more, meanwhile)
        elapsed = round(time.monotonic() - started, 3)
        self.record = replace(self.record, returncode=returncode, elapsed_seconds=elapsed, finished_at=time.time())
        return failure

    def fail(self, diagnosis: Diagnosis) -> None:
        diagnosis = diagnosis.for_stage(self.command.result.stage)
        self.record = replace(self.record, finished_at=time.time(), **asdict(diagnosis))

    def _run(
        self, lock: Lock, trace: Trace, more: dict[str, str], meanwhile: Callable[[], Diagnosis | None]
    ) -> tuple[int, Diagnosis | None]:
        command, oom_kills = self.command, _count_oom_kills()
        program, *arguments = self.record.args
        argv = [command.python if program == "python" else program, *arguments]
        with reserved_port() as port, command.log.open("ab") as log:
            environment = command_environment(command, self.record.gpus, port) | more
            environment |= trace.begin(environment)
            process = None
            try:
                if (pid := self._fork(argv, environment, [log.fileno(), lock.descriptor])) is None:
                    process = subprocess.Popen(
                        argv,
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                        # Should this guard be killed, the lock stays taken for as long as the command lives.
                        pass_fds=[lock.descriptor],
                    )
                    pid = process.pid
            except OSError as error:
                message = f"Cannot run {program}: {error.strerror}."
                log.write(f"{message}\n".encode(errors="replace"))
                return 127 if error.errno == errno.ENOENT else 126, Diagnosis("exit", message, MISSING_PROGRAM)
            except UnicodeEncodeError as error:
                message = f"The locale's encoding, {error.encoding}, cannot write {error.object!a}."
                return 126, Diagnosis("exit", message, "Launch with a UTF-8 locale, or with PYTHONUTF8=1.")
            returncode, stop = self._supervisor.supervise(command, pid, meanwhile)
            if process:
                process.returncode = returncode
        if stop or returncode == 0:
            return returncode, stop
        return returncode, diagnose_exit(
            returncode,
            last_lines(command.log, command.secrets),
            oom_killed=_count_oom_kills() > oom_kills,
            disk_full=shutil.disk_usage(command.root.folder).free < _FULL_BELOW_BYTES,
        )

    def _fork(self, argv: list[str], environment: dict[str, str], descriptors: list[int]) -> int | None:
        command, supervisor = self.command, self._supervisor
        if not command.preload:
            return None
        pid, notices = supervisor.fork_servers.start(
            command, argv, environment, descriptors, lambda: supervisor.stop_wanted(command)
        )
        self.record = replace(self.record, notices=notices)
        return pid


def _count_oom_kills() -> int:
    try:
        return int(Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].split()[0])
    except (OSError, IndexError):
        return 0
