"""The task on each of a job's nodes: it keeps a Ray node up, and ends all of that, and only that, afterwards."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from orchestrator import slurm_commands
from orchestrator.plan import allocation
from orchestrator.records import Json
from orchestrator.run.cluster.embedded import OBJECT_STORE_BYTES, prepare_embedded, print_ray_logs
from orchestrator.run.cluster.gpus import visible_gpus
from orchestrator.run.cluster.keeper import end_descendants
from orchestrator.run.guard.processes import adopt_orphans, reap
from orchestrator.run.slurm.step import forget_tasks

_POLL_SECONDS = 0.2
_RESCUE_SECONDS = 20
_LONGEST_RESCUE_SECONDS = 1200  # Slurm takes five minutes or more to give a node up.


class _Task:
    def __init__(self) -> None:
        self.name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self._is_signalled = self._is_dismissed = False
        # Slurm signals all steps at once. Stages need this process until they have saved.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(number, lambda *_: setattr(self, "_is_signalled", True))
        self._reports = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self._input = os.fdopen(os.dup(0), "rb", buffering=0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def run(self) -> None:
        adopt_orphans()
        self._report(launched_from=os.environ.get("SLURM_LAUNCH_NODE_IPADDR", ""))
        while not select.select([self._input], [], [], _POLL_SECONDS)[0]:
            if self._is_signalled:
                return
        if not (line := self._input.readline().strip()):
            return
        orders, scratch = json.loads(line), None
        try:
            gpus = visible_gpus(allocation.granted_gpus() if orders["gpus"] is None else orders["gpus"])
            scratch = _prepare(gpus, orders["token"])
            self._keep(self._start_ray(orders, len(gpus), scratch), orders["head"])
        except Exception as error:
            self._report(failed=f"On {self.name}: {' '.join(str(error).split()) or type(error).__name__}")
            raise
        finally:
            end_descendants()
            if scratch:
                shutil.rmtree(scratch, ignore_errors=True)
        if orders["driver_node"] not in (None, self.name):
            self._rescue(orders["driver_node"])

    def _start_ray(self, orders: Json, gpus: int, scratch: Path) -> int:
        """As `ray start` does, which would look for its address by way of a public one. Returns the raylet's id."""
        from ray._private.node import Node  # Ray reads its variables when it is imported.
        from ray._private.parameter import RayParams

        with _connection(orders["head"]) as connection:
            address = connection.getsockname()[0]
        options: Json = {
            "gcs_address": orders["head"],
            "node_name": self.name,
            "node_ip_address": address,
            "num_cpus": orders["cpus"] or allocation.granted_cpus(),
            "num_gpus": gpus,
            "memory": orders["memory"] or allocation.granted_memory(),
            "object_store_memory": OBJECT_STORE_BYTES,
            "temp_dir": str(scratch),
            "include_log_monitor": False,
            **dict.fromkeys(("dashboard_agent_listen_port", "min_worker_port", "max_worker_port"), 0),
        }

        def start() -> int:
            node: Any = Node(RayParams(**options), head=False, shutdown_at_exit=False, spawn_reaper=False)
            return int(node.all_processes["raylet"][0].process.pid)

        try:
            return start()
        except Exception as error:
            print_ray_logs(scratch)
            if self._is_signalled or "timed out during startup" not in str(error):
                raise
        end_descendants()  # On a busy machine a raylet may give up while it starts.
        return start()

    def _keep(self, raylet: int, head: str) -> None:
        while not (raylet in reap()[0] or self._hears_dismissal(_POLL_SECONDS) or self._input.closed):
            if self._is_signalled:  # srun passes nothing on any more, so the head's end is the only sign.
                try:
                    _connection(head).close()
                except OSError:
                    return

    def _hears_dismissal(self, seconds: float) -> bool:
        """An empty line is the driver's own word. If the input just ends, the driver is dead."""
        if self._input.closed:
            time.sleep(seconds)
        elif select.select([self._input], [], [], seconds)[0]:
            with self._input:
                self._is_dismissed = bool(self._input.read(1))
        return self._is_dismissed

    def _rescue(self, driver_node: str) -> None:
        """So that it outlives a node, the job has --no-kill. Slurm may then keep it although its driver's is dead."""
        job, due = os.environ["SLURM_JOB_ID"], time.monotonic()
        deadline = due + _LONGEST_RESCUE_SECONDS
        while not (self._is_dismissed or self._is_signalled or self._hears_dismissal(_POLL_SECONDS)):
            if self._input.closed and time.monotonic() > deadline:
                return
            if time.monotonic() >= due:
                due = time.monotonic() + _RESCUE_SECONDS * max(1, allocation.granted_nodes() / 4)
                with contextlib.suppress(slurm_commands.SlurmError):
                    if slurm_commands.job_state(job, on_node=driver_node) is None:
                        if (state := slurm_commands.job_state(job)) and state.state == "RUNNING":
                            slurm_commands.requeue(job)
                        return

    def _report(self, **words: str) -> None:
        with contextlib.suppress(OSError):
            print(json.dumps(words), file=self._reports)


def _prepare(gpus: list[str], token: str) -> Path:
    """Gives this process the environment of Ray's, from which stages take what describes the node."""
    temporary = tempfile.gettempdir()
    os.environ["RAY_AUTH_TOKEN"] = token
    scratch, environment = prepare_embedded(gpus)
    (scratch / "token").write_text(environment.pop("RAY_AUTH_TOKEN"))
    # Ray needs a short name, and stages the disk that the site has chosen for jobs.
    (scratch / "tmp").symlink_to(temporary)
    os.environ.clear()
    os.environ.update(environment, RAY_AUTH_TOKEN_PATH=str(scratch / "token"), TMPDIR=str(scratch / "tmp"))
    forget_tasks()
    return scratch


def _connection(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    return socket.create_connection((host.strip("[]"), int(port)), 10)


if __name__ == "__main__":
    _Task().run()
    sys.stderr.flush()
    os._exit(0)  # Ray's client would first wait for its head.
