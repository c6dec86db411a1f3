"""The job step that has one task on each node. Its input tells them where the head is, and its end dismisses them."""

import contextlib
import ipaddress
import json
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.plan import allocation
from orchestrator.plan.resources import ClusterSettings
from orchestrator.run.cluster.embedded import token_in
from orchestrator.run.cluster.messages import PACKAGE_PARENT
from orchestrator.run.guard.diagnosis import last_lines

_GOODBYE_SECONDS = 15
# The job's own layout of tasks must not shape this step. Lightning and others also take it for their own.
_TASK_VARIABLES = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS", "SLURM_TASKS_PER_NODE"),
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPUS_PER_TASK", "SLURM_TRES_BIND"),
    *("SLURM_CPU_BIND", "SLURM_GPU_BIND", "SLURM_DISTRIBUTION", "SLURM_EXACT", "SLURM_LABELIO", "PMI_", "PMIX_"),
)


def forget_tasks() -> None:
    for name in [name for name in os.environ if name.startswith(_TASK_VARIABLES)]:
        del os.environ[name]


class Step:
    def __init__(self, settings: ClusterSettings, log: Path, *, rescues: bool) -> None:
        """With `rescues`, the nodes requeue the job if this one dies."""
        self._log, self._nodes = log, allocation.granted_nodes()
        self._unread = b""
        self._addresses: list[str] = []
        self._failures: list[str] = []
        self._has_ended = False
        self._orders = {"cpus": settings.cpus, "gpus": settings.gpus, "memory": settings.memory}, rescues
        options = [f"--nodes={self._nodes}", f"--ntasks={self._nodes}", "--ntasks-per-node=1", "--job-name=ray"]
        options += ["--overlap", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--mpi=none", "--cpu-bind=none"]
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as errors:
            self._srun = subprocess.Popen(
                ["srun", *options, "--export=ALL", "--input=all", sys.executable, "-m", "orchestrator.run.slurm.node"],
                cwd=PACKAGE_PARENT,
                # Each node has GPUs of its own.
                env={name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                start_new_session=True,
            )

    def launching_address(self, give_up: Callable[[], bool]) -> str:
        """This machine's, as the nodes see it. A host's name may stand for loopback, or for another network."""
        while len(self._addresses) < self._nodes:
            self._read(0.1)
            if self.has_failed() or give_up():
                raise UsageError(f"srun did not start a task on each of the job's nodes. {self.last_words()}")
        known = [address for address in self._addresses if address] or [socket.gethostbyname(socket.gethostname())]
        return min(known, key=lambda address: ipaddress.ip_address(address).is_loopback)

    def invite(self, head: str, environment: Mapping[str, str]) -> None:
        """The token travels here, and so is in no argv, script or shared file."""
        size, rescues = self._orders
        driver = os.environ.get("SLURMD_NODENAME") if rescues else None
        self._send(json.dumps({"head": head, "token": token_in(environment), "driver_node": driver, **size}))

    def has_failed(self) -> bool:
        self._read(0)
        return self._has_ended or bool(self._failures)

    def last_words(self) -> str:
        cause = self._failures or last_lines(self._log)[-1:]
        return " ".join([*cause[:1], f"The nodes' output is in {self._log}."])

    def dismiss(self) -> None:
        assert self._srun.stdin
        if not self._srun.stdin.closed:
            self._send("")
            self._srun.stdin.close()

    def wait(self) -> None:
        """Not for long, since srun would wait for a dead node."""
        deadline = time.monotonic() + _GOODBYE_SECONDS
        while not self._has_ended and time.monotonic() < deadline:
            self._read(0.1)
        if not self._has_ended:
            self._srun.kill()
        self._srun.wait()
        assert self._srun.stdout
        self._srun.stdout.close()

    def _send(self, line: str) -> None:
        assert self._srun.stdin
        with contextlib.suppress(OSError):
            self._srun.stdin.write(f"{line}\n".encode())

    def _read(self, seconds: float) -> None:
        assert self._srun.stdout
        if self._has_ended or not select.select([self._srun.stdout], [], [], seconds)[0]:
            return
        chunk = self._srun.stdout.read(1 << 16)
        self._has_ended = not chunk
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError):  # A site's prolog may print too.
                match json.loads(line):
                    case {"launched_from": str(address)}:
                        self._addresses.append(address)
                    case {"failed": str(why)}:
                        self._failures.append(why)
