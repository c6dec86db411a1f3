"""Starts the embedded Ray. `ray.init` has no arguments for some of this, so it reaches into Ray."""

import functools
import time
from pathlib import Path
from typing import Any

import ray
from ray._private import parameter, ray_constants
from ray._private.node import Node
from ray.experimental import internal_kv

from orchestrator.records import Json
from orchestrator.run.cluster.embedded import HEAD_FILE, OBJECT_STORE_BYTES, print_ray_logs
from orchestrator.run.cluster.messages import Connect
from orchestrator.run.guard.diagnosis import last_lines
from orchestrator.store.documents import replace_text

_start_api_server = Node.start_api_server


def start_embedded(connect: Connect) -> str | None:
    """Returns the dashboard's host and port. An `address` is this machine's, for a head that other nodes join."""
    settings = connect.settings
    # The agent's fixed port would collide with another Ray's.
    fixed: Json = {"dashboard_agent_listen_port": 0, "no_monitor": True, "include_log_monitor": False}
    vars(parameter)["RayParams"] = functools.partial(parameter.RayParams, **fixed)
    node: Any = Node
    node.start_api_server = _start_dashboard if settings.dashboard else _skip_dashboard
    assert connect.scratch
    try:
        ray.init(
            "local",
            num_cpus=settings.cpus,
            num_gpus=len(connect.cards),
            include_dashboard=settings.dashboard,
            object_store_memory=OBJECT_STORE_BYTES,
            log_to_driver=False,
            _memory=settings.memory,
            _node_ip_address=settings.address,
            _temp_dir=str(connect.scratch),
        )
    except Exception:
        print_ray_logs(connect.scratch)
        raise
    replace_text(connect.scratch / HEAD_FILE, ray.get_runtime_context().gcs_address)
    return _await_dashboard(ray._private.worker.global_worker.node) if settings.dashboard else None


def _skip_dashboard(node: Any, **_: Any) -> None:
    """Ray would start the dashboard's process all the same, only for its usage statistics, and wait for it."""
    node._webui_url = ""


def _start_dashboard(node: Any, **options: Any) -> None:
    """Ray waits seconds for the dashboard's address before it starts anything else. An empty one lets it go on."""
    look_up = internal_kv._internal_kv_get
    vars(internal_kv)["_internal_kv_get"] = lambda *_, **__: b""
    try:
        _start_api_server(node, **options)
    finally:
        vars(internal_kv)["_internal_kv_get"] = look_up


def _await_dashboard(node: Any) -> str:
    namespace = ray_constants.KV_NAMESPACE_DASHBOARD
    (dashboard,) = node.all_processes[ray_constants.PROCESS_TYPE_DASHBOARD]
    patience = ray_constants.RAY_DASHBOARD_STARTUP_TIMEOUT_S
    deadline = time.monotonic() + patience
    while not (address := internal_kv._internal_kv_get(ray_constants.DASHBOARD_ADDRESS, namespace=namespace)):
        if (code := dashboard.process.poll()) is not None or time.monotonic() > deadline:
            logs = [Path(node.get_logs_dir_path(), f"dashboard.{kind}") for kind in ("log", "err")]
            cause = ["no output", *(line for log in logs for line in last_lines(log))][-1]
            fault = f"did not start in {patience} s" if code is None else f"ended with code {code}"
            raise RuntimeError(f"its dashboard {fault} ({cause}). Try cluster.dashboard=false.")
        time.sleep(0.02)
    internal_kv._internal_kv_put(b"webui:url", address, namespace=namespace)
    return address.decode()
