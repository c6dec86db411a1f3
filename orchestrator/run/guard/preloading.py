"""Starts a command with `preload` as a fork of a server that has imported its libraries."""

import contextlib
import json
import re
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from orchestrator.records import Json
from orchestrator.run.guard.command import ATTEMPT_VARIABLE, Command

_SERVER = str(Path(__file__).with_name("fork_server.py"))
_MOST_SERVERS = 2
_IMPORT_SECONDS = 600
_TITLE_BYTES = 2048
"""Room in the server's command line, over which a fork writes its own."""
_VARYING = ("CUDA_VISIBLE_DEVICES", "MASTER_PORT", "PET_MASTER_PORT", "WANDB_NAME", "WANDB_JOB_TYPE", "MLFLOW_TAGS")
"""A fork sets these for itself, as it does all of ours. Every other variable is part of what a server is."""


@dataclass(frozen=True)
class PythonCall:
    interpreter: tuple[str, ...]
    """With its flags."""
    kind: str
    """-m, -c or script."""
    target: str
    arguments: list[str]

    @classmethod
    def parse(cls, argv: list[str]) -> "PythonCall | None":
        """None for another program, and for what only the interpreter itself can run."""
        at = 1
        while at < len(argv) and re.fullmatch(r"-[bBOsu]+|-[WX].*", argv[at]):
            at += 2 if argv[at] in ("-W", "-X") else 1
        if not re.fullmatch(r"python[\d.]*", Path(argv[0]).name) or at >= len(argv):
            return None
        if argv[at] in ("-m", "-c") and argv[at + 1 :]:
            return cls(tuple(argv[:at]), argv[at], argv[at + 1], argv[at + 2 :])
        is_script = argv[at].endswith(".py") and Path(argv[at]).is_file()
        return cls(tuple(argv[:at]), "script", argv[at], argv[at + 1 :]) if is_script else None

    def first_path(self, environment: dict[str, str]) -> str | None:
        """What the interpreter would put at the front of `sys.path`."""
        if environment.get("PYTHONSAFEPATH"):
            return None
        if self.kind == "script":
            return str(Path(self.target).resolve().parent)
        return str(Path.cwd()) if self.kind == "-m" else ""


class _Server:
    def __init__(self, call: PythonCall, command: Command, environment: dict[str, str]) -> None:
        self.about: Json = {}
        """What it says once it has imported."""
        self._identity = _identity(call, command, environment)
        self._environment = environment
        self._trace = tempfile.NamedTemporaryFile(prefix="preload-")  # noqa: SIM115 - until `wait_until_ready`
        self._control, theirs = socket.socketpair()
        setup = json.dumps({"modules": command.preload, "varying": _varying(environment)})
        own = {"ORCHESTRATOR_TRACE": self._trace.name, ATTEMPT_VARIABLE: "0" * len(command.marker)}
        with theirs, tempfile.TemporaryFile() as output:
            self.process = subprocess.Popen(
                [*call.interpreter, _SERVER, str(theirs.fileno()), setup, " " * _TITLE_BYTES],
                env=environment | own,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                pass_fds=[theirs.fileno()],
            )

    def wait_until_ready(self, give_up: Callable[[], bool]) -> None:
        with self._trace:
            self.about = _answer(self._control, give_up)

    def suits(self, call: PythonCall, command: Command, environment: dict[str, str]) -> bool:
        same = (environment.get(name) == self._environment.get(name) for name in self.about.get("read", ()))
        return _identity(call, command, environment) == self._identity and all(same)

    def fork(self, request: Json, descriptors: list[int], give_up: Callable[[], bool]) -> Json:
        ours, theirs = socket.socketpair()
        with ours, contextlib.suppress(OSError):
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno(), *descriptors])
            ours.sendall(f"{json.dumps(request)}\n".encode())
            return _answer(ours, give_up)
        return {}

    def close(self) -> None:
        self._control.close()
        self.process.kill()
        self.process.wait()


class ForkServers:
    """A guard's own, so that each fork becomes its child. They last from one of its commands to the next."""

    def __init__(self) -> None:
        self._servers: list[_Server] = []
        """The one that was used last comes last."""

    def pids(self) -> set[int]:
        return {server.process.pid for server in self._servers if server.process.poll() is None}

    def start(
        self,
        command: Command,
        argv: list[str],
        environment: dict[str, str],
        descriptors: list[int],
        stop_wanted: Callable[[], object],
    ) -> tuple[int | None, list[str]]:
        """The command's process id, or None if it has to be started in the usual way, and what the user should know.

        `descriptors` are those of its log and its lock.
        """
        if sys.platform != "linux":
            return None, ["preload needs Linux, so commands start without it."]
        if (call := PythonCall.parse(argv)) is None:
            return None, [f"{command.result.stage} starts without preload, which is for `python SCRIPT.py`, -m or -c."]
        deadline = time.monotonic() + min(filter(None, (command.timeout, command.idle_timeout, _IMPORT_SECONDS)))

        def give_up() -> bool:
            return bool(stop_wanted()) or time.monotonic() > deadline

        request = asdict(call) | {"argv": argv, "cwd": str(command.cwd), "path": call.first_path(environment)}
        request["fresh_start"] = str(command.fresh_start_request)
        for _ in range(2):  # A server that is stale or dead is replaced once.
            server = self._server_for(call, command, environment, give_up)
            answer = server.about
            if "read" in answer:
                varying = sorted({*_varying(environment), *server.about["varying"]})
                answer = server.fork(request | {"environment": environment, "varying": varying}, descriptors, give_up)
            if "pid" in answer:
                return answer["pid"], server.about["notices"]
            if "refusal" in answer:
                return None, [f"{command.result.stage} starts without its preload, since {answer['refusal']}."]
            self._servers.remove(server)
            server.close()
            if give_up():
                break
        return None, [] if stop_wanted() else [f"{command.result.stage} starts without its preload, which failed."]

    def close(self, keep: int = 0) -> None:
        while len(self._servers) > keep:
            self._servers.pop(0).close()

    def _server_for(
        self, call: PythonCall, command: Command, environment: dict[str, str], give_up: Callable[[], bool]
    ) -> _Server:
        if server := next((known for known in self._servers if known.suits(call, command, environment)), None):
            self._servers.remove(server)
        else:
            self.close(keep=_MOST_SERVERS - 1)
            server = _Server(call, command, environment)
            server.wait_until_ready(give_up)
            server.about["varying"] = _varying(environment)
        self._servers.append(server)
        return server


def _varying(environment: dict[str, str]) -> list[str]:
    return [name for name in environment if name in _VARYING or name.startswith("ORCHESTRATOR_")]


def _identity(call: PythonCall, command: Command, environment: dict[str, str]) -> object:
    fixed = {name: environment[name] for name in environment.keys() - _varying(environment)}
    # A library that has looked for a GPU in vain does not look again.
    return call.interpreter, command.preload, command.cwd, fixed, bool(environment["CUDA_VISIBLE_DEVICES"])


def _answer(channel: socket.socket, give_up: Callable[[], bool]) -> Json:
    """Empty if none comes."""
    text = b""
    with contextlib.suppress(OSError):
        while not text.endswith(b"\n") and not give_up():
            if select.select([channel], [], [], 0.1)[0]:
                if not (more := channel.recv(1 << 16)):
                    break
                text += more
    return dict(json.loads(text)) if text.endswith(b"\n") else {}
