"""Runs a service and says when it is ready. For one of its users, tells whether it lasted."""

import contextlib
import ipaddress
import math
import shutil
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import psutil

from orchestrator.plan.symbols import as_written
from orchestrator.records import LockNote
from orchestrator.run.guard.command import TOKEN_VARIABLE, Command, UsedService, reserved_port
from orchestrator.run.guard.diagnosis import Diagnosis, service_lost
from orchestrator.run.guard.execution import Execution
from orchestrator.run.guard.supervision import NO_LONGER_NEEDED
from orchestrator.run.guard.tracing import Trace
from orchestrator.run.guard.upstream import protection_of_results
from orchestrator.store.coordination import Lock, request_stop

_LOOPBACK = "127.0.0.1"
_PROBE_SECONDS, _PROBE_INTERVAL = 5.0, 0.25
_MOST_REFUSALS, _MOST_BUSY_SECONDS = 8, 300.0


def run_service(execution: Execution, lock: Lock, note: LockNote, node_address: str) -> None:
    """Once it is ready, `note` gains its address."""
    command, role = execution.command, execution.command.service
    assert role is not None
    host = _LOOPBACK if role.on_loopback else node_address
    started, probed = time.monotonic(), 0.0

    def fill(text: str) -> str:
        return text.replace(as_written("port", ""), str(port)).replace(as_written("host", ""), host)

    def until_ready() -> Diagnosis | None:
        nonlocal probed
        if "address" in note or time.monotonic() - probed < _PROBE_INTERVAL:
            return None
        probed = time.monotonic()
        if _probe(command, host, port) == "ready":
            address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            note.update({"exposed": role.on_loopback and _listens_beyond_loopback(port), "address": address})
            lock.write_note(note)
        elif host != _LOOPBACK and _probe(command, _LOOPBACK, port) == "ready" != _probe(command, host, port):
            analysis = "Have it listen on ${host:}. Or set local: true, and its users run on its node."
            return Diagnosis("exit", "It listens on loopback alone, where other nodes cannot reach it.", analysis)
        elif role.patience and probed - started > role.patience:
            analysis = "See that it listens on ${port:} and answers `ready`. services.{stage}.timeout=TIME allows more."
            return Diagnosis("timeout", f"It was not ready after {role.patience:g} s.", analysis)
        return None

    command.folder.mkdir(parents=True, exist_ok=True)
    try:
        with reserved_port() as port:
            execution.record = replace(execution.record, args=list(map(fill, execution.record.args)))
            more = {name: fill(value) for name, value in command.stage_env.items()} | protection_of_results(command)
            failure = execution.run(lock, Trace(command), more, until_ready)
    finally:
        shutil.rmtree(command.folder, ignore_errors=True)
    if failure != NO_LONGER_NEEDED:
        analysis = "A service must stay in the foreground until it is stopped. See its log."
        execution.fail(failure or Diagnosis("exit", "It ended by itself, with exit code 0.", analysis))


def lost_service(user: Command, stop_wanted: Callable[[], object]) -> Diagnosis | None:
    """For when the user has ended. It may have taken a dead service's silence for an answer, and exited 0."""
    for used in user.services:
        if not _has_lasted(used, stop_wanted):
            with contextlib.suppress(OSError):  # One that only fails its `ready` must be started again too.
                request_stop(user.segment, used.command.marker, "unwell")
            return service_lost(used.command.result.stage)
    return None


def _has_lasted(used: UsedService, stop_wanted: Callable[[], object]) -> bool:
    """One that is busy with another user is waited for."""
    service, (host, _, port) = used.command, used.address.removeprefix("http://").rpartition(":")
    assert service.service is not None
    deadline, refusals = time.monotonic() + min(service.service.patience or math.inf, _MOST_BUSY_SECONDS), 0
    while not service.segment.attempt(service.attempt.id).exists():
        if (answer := _probe(service, host.strip("[]"), int(port))) == "ready":
            return True
        refusals += answer == "down"
        if refusals >= _MOST_REFUSALS or time.monotonic() > deadline or stop_wanted():
            break
        time.sleep(_PROBE_INTERVAL)
    return False


def _probe(service: Command, host: str, port: int) -> Literal["ready", "busy", "down"]:
    from http.client import HTTPConnection, HTTPException  # Slow to import, and most guards never need it.

    assert service.service is not None
    try:
        if service.service.ready is None:
            socket.create_connection((host, port), _PROBE_SECONDS).close()
            return "ready"
        with contextlib.closing(HTTPConnection(host, port, _PROBE_SECONDS)) as connection:
            headers = {"Authorization": f"Bearer {service.stage_env[TOKEN_VARIABLE]}"}
            connection.request("GET", service.service.ready, headers=headers)
            response = connection.getresponse()
            response.read(1 << 16)
            return "ready" if response.status < 400 else "busy" if response.status == 429 else "down"
    except TimeoutError:
        return "busy"
    except (OSError, HTTPException):
        return "down"


def _listens_beyond_loopback(port: int) -> bool:
    with contextlib.suppress(psutil.Error):
        listeners = (c.laddr for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
        return any(at and at.port == port and not ipaddress.ip_address(at.ip).is_loopback for at in listeners)
    return False
