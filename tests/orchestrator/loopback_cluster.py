"""A real Ray cluster of several nodes on loopback. Run as a program, this file is the process that hosts it."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from unittest import mock

import psutil

from orchestrator.run.cluster.embedded import prepare_embedded
from orchestrator.run.guard.processes import adopt_orphans, descendants, reap, signal_all
from tests.orchestrator.harness import REPOSITORY

# So that a frozen node is declared dead in seconds, not in a minute.
IMPATIENT = {"health_check_period_ms": 500, "health_check_timeout_ms": 2000, "health_check_failure_threshold": 3}


def free_port():
    """Below those that the kernel hands out, so that no outgoing connection takes it before it is bound."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.randrange(30000, 32700)))
            return probe.getsockname()[1]


class LoopbackCluster:
    def __init__(self, env=None):
        self.token = os.urandom(32).hex()
        with mock.patch.dict(os.environ, RAY_AUTH_TOKEN=self.token):
            self.scratch, environment = prepare_embedded([])
        del environment["CUDA_VISIBLE_DEVICES"]
        shared = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
        self.client_env = {name: environment[name] for name in shared}
        # Not a URL, so the ping that a head sends even with usage stats off goes nowhere.
        self._env = environment | {"RAY_USAGE_STATS_REPORT_URL": "nowhere"} | (env or {})
        self._hosts = []
        self.address = None

    def add_node(self, name, wrapper=(), **arguments):
        """Returns the node's host process, whose descendants are all that runs on that node."""
        arguments = {"node_name": name, "gcs_address": self.address, "temp_dir": str(self.scratch), **arguments}
        # On a busy machine a raylet may give up while it starts. That is no fault of what is being tested.
        for _ in range(3):
            host = subprocess.Popen(
                [*wrapper, sys.executable, "-m", __name__, json.dumps(arguments)],
                cwd=REPOSITORY,
                env=self._env | {"NODE": name},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            self._hosts.append(host)
            if ready := next((line for line in host.stdout if line.startswith('["')), None):
                break
        assert ready, f"the node {name} did not start"
        address, dashboard = json.loads(ready)
        if self.address is None:
            self.address, self.dashboard = address, f"http://{dashboard}"
            # As `ray start` does. Without it, a submitted job may be handed any Ray that runs on this machine.
            (self.scratch / "ray_current_cluster").write_text(address)
        return psutil.Process(host.pid)

    def get(self, path, base=None):
        request = urllib.request.Request(
            (base or self.dashboard) + path, headers={"Authorization": f"Bearer {self.token}"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return response.read().decode()

    def count_alive(self):
        nodes = json.loads(self.get("/api/v0/nodes"))["data"]["result"]["result"]
        return sum(node["state"] == "ALIVE" for node in nodes)

    def close(self):
        for host in self._hosts:
            with contextlib.suppress(OSError):
                host.communicate()
        shutil.rmtree(self.scratch, ignore_errors=True)


def host_node(arguments):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    adopt_orphans()
    head = arguments["gcs_address"] is None
    defaults = {
        "object_store_memory": 100_000_000,
        "dashboard_agent_listen_port": free_port(),
        "dashboard_port": free_port(),
        "include_dashboard": False,
        "include_log_monitor": False,
        "min_worker_port": 0,
        "max_worker_port": 0,
        "_system_config": IMPATIENT if head else None,
    }
    try:
        node = Node(RayParams(**defaults | arguments), head=head, shutdown_at_exit=False, spawn_reaper=False)
        print(json.dumps([node.gcs_address, node.webui_url]), flush=True)
        sys.stdin.read()
    finally:
        while reap()[1]:
            signal_all(descendants(), signal.SIGKILL)


if __name__ == "__main__":
    host_node(json.loads(sys.argv[1]))
