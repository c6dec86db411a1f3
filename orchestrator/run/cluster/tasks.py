"""The functions that run as Ray tasks.

They are sent by value and import nothing of this package, because a node's Ray may run on another interpreter.
"""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import ray
import yaml

_POLL_SECONDS = 0.25
# The dashboard keeps its copy of the output on the node's own disk. The log file always has all of it.
_MOST_BYTES_A_POLL = 1 << 16
_MOST_BYTES_SHOWN = 1 << 26
_guards: list[Connection] = []


def run_stage(python: str, package_parent: str, payload: bytes, log: str, marker: str) -> bytes:
    guard = _idle_guard(python, package_parent)
    echo, raylet = _Echo(Path(log)), os.getppid()
    try:
        node, gpus = ray.get_runtime_context().get_node_id(), [str(gpu) for gpu in ray.get_gpu_ids()]
        guard.send((payload, node, ray.util.get_node_ip_address(), gpus))  # type: ignore[no-untyped-call]
        while not guard.poll(_POLL_SECONDS):
            echo.catch_up()
            if os.getppid() != raylet:
                raise RuntimeError("The node's raylet died.")
        outcome, error_message = guard.recv()
    except (EOFError, ConnectionError):
        _kill_marked(marker)
        raise RuntimeError("The process that guarded the command was killed.") from None
    except BaseException:
        guard.close()  # On this the guard stops the command.
        raise
    _guards.append(guard)
    echo.catch_up()
    if error_message:
        # Only a task that raises shows as FAILED. The outcome travels with the error.
        error = RuntimeError(error_message)
        vars(error)["outcome"] = outcome
        raise error
    return bytes(outcome)


def inspect_node(python: str, package_parent: str, paths: dict[str, str]) -> str | None:
    """What keeps this node from running stages, if anything."""
    for words, path in {**paths, "the interpreter": python, "the orchestrator's code": package_parent}.items():
        if not Path(path).exists():
            return f"does not see {words} ({path})"
    check = [python, "-c", "import orchestrator.run.guard.attempt"]
    process = subprocess.run(check, cwd=package_parent, capture_output=True, text=True, check=False)
    return f"cannot run the orchestrator with {python}: {process.stderr.strip()[-200:]}" if process.returncode else None


def smallest_card() -> int:
    """In bytes, or 0 if that is not known. Ray chooses the card, so the smallest is all that can be relied on."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        return min(map(int, subprocess.check_output(query, text=True, timeout=30).split())) << 20
    return 0


def inspect_autoscaler(gcs_port: str) -> dict[str, tuple[dict[str, float], float]] | None:
    """On the head: each node type that can be added, its resources and how many. Ray has no call that tells this."""
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        flags = dict(word.partition("=")[::2] for word in words)
        is_monitor = any(word.endswith("/monitor.py") and "/autoscaler/" in word for word in words)
        if not (is_monitor and flags.get("--gcs-address", "").endswith(f":{gcs_port}")):
            continue
        if "--autoscaling-config" not in flags:
            return None
        path = Path(process.cwd(), Path(flags["--autoscaling-config"]).expanduser())
        config = yaml.safe_load(path.read_text())
        in_all = config.get("max_workers", math.inf)
        growing = {
            name: (kind.get("resources"), min(in_all, kind.get("max_workers", in_all)))
            for name, kind in config.get("available_node_types", {}).items()
            if kind.get("max_workers") != 0
        }
        return (growing if all(resources for resources, _ in growing.values()) else {}) if growing else None
    # KubeRay starts the head without a monitor when its autoscaler runs in a container beside it.
    return {} if "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ else None


def placeholder() -> None:
    """Does nothing. While it waits for resources, the autoscaler sees that they are wanted."""


def _idle_guard(python: str, package_parent: str) -> Connection:
    if _guards and not (guard := _guards.pop()).poll(0):
        return guard
    ours, theirs = socket.socketpair()
    with theirs:
        subprocess.run(
            [python, "-m", "orchestrator.run.guard", str(theirs.fileno())],
            cwd=package_parent,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            check=True,
        )
    return Connection(ours.detach())


def _kill_marked(marker: str) -> None:
    found = True
    while found:
        found = False
        for environment in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if marker.encode() in environment.read_bytes().split(b"\0"):
                    os.kill(int(environment.parent.name), signal.SIGKILL)
                    found = True


class _Echo:
    """Copies the log's new bytes to the task's output, which is what the dashboard shows."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._offset = self._shown = 0

    def catch_up(self) -> None:
        with contextlib.suppress(OSError), self._log.open("rb") as file:
            start = max(self._offset, file.seek(0, os.SEEK_END) - _MOST_BYTES_A_POLL)
            if self._shown >= _MOST_BYTES_SHOWN:
                return
            file.seek(start)
            data = file.read(_MOST_BYTES_A_POLL)
            self._shown += len(data)
            if start > self._offset or self._shown >= _MOST_BYTES_SHOWN:
                sys.stdout.write(f"\n[Too much output to show here. All of it is in {self._log}]\n")
            self._offset = start + len(data)
            sys.stdout.write(data.decode(errors="replace"))
            sys.stdout.flush()
