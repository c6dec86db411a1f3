"""Starts a command's process, sees it to its end, and says how it went."""

import errno
import os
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
_Ending = tuple[int, Diagnosis | None]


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

    def stop_wanted(self) -> Diagnosis | None:
        return self._supervisor.stop_wanted(self.command)

    def fail(self, diagnosis: Diagnosis) -> None:
        diagnosis = diagnosis.for_stage(self.command.result.stage)
        self.record = replace(self.record, finished_at=time.time(), **asdict(diagnosis))

    def _failing(self, failure: Diagnosis) -> None:
        """Called before a stopped command gets its grace. A lone one has nobody to tell."""

    def _run(
        self, lock: Lock, trace: Trace, more: dict[str, str], meanwhile: Callable[[], Diagnosis | None]
    ) -> _Ending:
        command, oom_kills = self.command, _count_oom_kills()
        program, *arguments = self.record.args
        argv = [command.python if program == "python" else program, *arguments]
        with reserved_port() as port, command.log.open("ab") as log:
            environment = command_environment(command, self.record.gpus, port) | more
            environment |= trace.begin(environment)
            if ending := self._run_forked(argv, environment, [log.fileno(), lock.descriptor], meanwhile):
                return self._diagnosed(*ending, oom_kills)
            try:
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
            except OSError as error:
                message = f"Cannot run {program}: {error.strerror}."
                log.write(f"{message}\n".encode(errors="replace"))
                return 127 if error.errno == errno.ENOENT else 126, Diagnosis("exit", message, MISSING_PROGRAM)
            except UnicodeEncodeError as error:
                message = f"The locale's encoding, {error.encoding}, cannot write {error.object!a}."
                return 126, Diagnosis("exit", message, "Launch with a UTF-8 locale, or with PYTHONUTF8=1.")
            process.returncode, stop = self._supervisor.supervise(command, process.pid, meanwhile, self._failing)
        return self._diagnosed(process.returncode, stop, oom_kills)

    def _diagnosed(self, returncode: int, stop: Diagnosis | None, oom_kills: int) -> _Ending:
        command = self.command
        if stop or returncode == 0:
            return returncode, stop
        return returncode, diagnose_exit(
            returncode,
            last_lines(command.log, command.secrets),
            oom_killed=_count_oom_kills() > oom_kills,
            disk_full=shutil.disk_usage(command.root.folder).free < _FULL_BELOW_BYTES,
        )

    def _run_forked(
        self,
        argv: list[str],
        environment: dict[str, str],
        descriptors: list[int],
        meanwhile: Callable[[], Diagnosis | None],
    ) -> _Ending | None:
        """None if it has to be started in the usual way."""
        command, supervisor = self.command, self._supervisor
        if not command.preload:
            return None
        was_empty = not any(command.folder.iterdir())
        pid, notices = supervisor.fork_servers.start(command, argv, environment, descriptors, self.stop_wanted)
        self.record = replace(self.record, notices=notices)
        ending = None if pid is None else supervisor.supervise(command, pid, meanwhile, self._failing)
        if not command.fresh_start_request.exists():
            return ending
        why = command.fresh_start_request.read_text()
        command.fresh_start_request.unlink()
        notice = f"{command.result.stage} started again without its preload, because {why}. Use `env`, or no `preload`."
        self.record = replace(self.record, notices=[*notices, notice])
        os.write(descriptors[0], f"[{notice}]\n".encode())
        if was_empty:
            shutil.rmtree(command.folder, ignore_errors=True)
            command.folder.mkdir(exist_ok=True)
        return None


def _count_oom_kills() -> int:
    try:
        return int(Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].split()[0])
    except (OSError, IndexError):
        return 0
