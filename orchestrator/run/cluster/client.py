"""The driver's handle on Ray."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from orchestrator.errors import UsageError
from orchestrator.plan.checks import Hardware
from orchestrator.plan.resources import ClusterSettings, Resources
from orchestrator.plan.stage import StageSpec
from orchestrator.run.cluster import messages
from orchestrator.run.cluster.embedded import HEAD_FILE, prepare_embedded
from orchestrator.run.cluster.gpus import card_sizes, describe_gpus, visible_gpus
from orchestrator.run.guard.diagnosis import last_lines
from orchestrator.run.scheduling.placement import Demand, Machine, Service, could_ever_run, why_impossible
from orchestrator.store.layout import SweepPaths

_REACH_SECONDS = 5
_START_SECONDS = 180
_Invite = Callable[[str, Mapping[str, str]], None]


class Cluster:
    """Nothing is started or joined until it is needed."""

    def __init__(self, settings: ClusterSettings, sweep: SweepPaths) -> None:
        self.settings = settings
        self.machines: list[Machine] = []
        self.node_types: list[Machine] | None = None
        self.dashboard: str | None = None
        self._log = sweep.ray_log
        self._relay: Connection | None = None
        self._keeper: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    @property
    def embedded(self) -> bool:
        return self.settings.address is None

    @property
    def connected(self) -> bool:
        return self._relay is not None

    def local_gpus(self) -> list[str]:
        return visible_gpus(self.settings.gpus) if self.embedded else []

    def hardware(self) -> Hardware:
        """A joined cluster's cards are left unknown: Ray fills one after another, so sharing them would idle some."""
        devices = self.local_gpus()
        sizes = card_sizes(devices, self.settings.gpu_memory)
        return Hardware(describe_gpus(devices), len(devices), min(sizes, default=self.settings.gpu_memory) or None)

    def has_gpus(self) -> bool:
        if self.embedded:
            return bool(self.local_gpus())
        self.connect()
        return any(machine.amounts.get("GPU") for machine in (*self.machines, *(self.node_types or ())))

    def could_ever_run(self, demand: Demand) -> bool:
        machines = self._possible_machines(demand)
        return machines is None or could_ever_run(demand, machines)

    def known_machines(self) -> list[Machine]:
        """Without starting or joining anything, so there may be none."""
        return self.machines if self.connected else self._possible_machines(Demand(Resources())) or []

    def refuse_impossible(self, stages: Iterable[StageSpec]) -> None:
        """Optional services do not count, since their users can go without."""
        distinct = {least_demand(stage): stage for stage in reversed(list(stages)) if not stage.from_folder}
        for demand, stage in distinct.items():
            if (machines := self._possible_machines(demand)) is None:
                continue
            required = [service for service in stage.services if not service.optional]
            for spec in (stage, *required):
                if why := why_impossible(spec.resources, machines):
                    raise UsageError(f"{spec.place}.resources: {why}.")
            if not could_ever_run(demand, machines):
                asked = " and ".join(f"{spec.place} ({spec.resources.describe()})" for spec in (stage, *required))
                remedy = "Lower their resources: with gpu_memory they can share a card, and a service may have cpus: 0."
                raise UsageError(f"{asked} must run at once, and can never fit together. {remedy}")

    def _possible_machines(self, demand: Demand) -> list[Machine] | None:
        """None if they are not known."""
        if self.embedded and not self.connected and not any(request.accelerator for request in demand.requests()):
            gpus, settings = self.local_gpus(), self.settings
            amounts: dict[str, float] = {"CPU": settings.cpus or os.cpu_count() or 1, "GPU": len(gpus)}
            memory = {"memory": settings.memory or psutil.virtual_memory().total}
            return [Machine("", "", amounts | memory, card_sizes(gpus, settings.gpu_memory))]
        if not self.connected or self.node_types == []:  # It can grow, and does not say by what.
            return None
        return [*self.machines, *(self.node_types or []) * len(demand.requests())]

    def connect(self, give_up: Callable[[], bool] = lambda: False) -> None:
        if self.connected:
            return
        if self.settings.address not in (None, "auto"):
            _refuse_unreachable(str(self.settings.address))
        try:
            if isinstance(answer := self._start(self.settings, give_up), messages.Refused):
                verb = "start the embedded Ray" if self.embedded else f"use the Ray cluster at {self.settings.address}"
                raise UsageError(f"Cannot {verb}: {answer.message}")
        except BaseException:
            self.close()
            raise
        self.dashboard, self.machines, self.node_types = answer.dashboard, answer.machines, answer.node_types

    def send(self, request: messages.Request) -> None:
        if self._relay:
            with contextlib.suppress(OSError):  # `receive` reports a dead relay.
                self._relay.send(request)

    def receive(self, seconds: float) -> list[messages.Update]:
        if self._relay is None:
            time.sleep(seconds)
            return []
        updates: list[messages.Update] = []
        try:
            while self._relay.poll(0 if updates else seconds):
                updates.append(self._relay.recv())
                if isinstance(updates[-1], messages.MachinesChanged):
                    self.machines = updates[-1].machines
        except (EOFError, OSError):
            self._relay.close()
            self._relay, self.machines = None, []
            updates.append(messages.RelayEnded())
        return updates

    def close(self) -> None:
        """Returns once no process of an embedded Ray, or of a command on it, is left."""
        self._end_relay()

    def _end_relay(self) -> None:
        if self._relay:
            self._relay.close()
        if self._keeper:
            process, lifeline = self._keeper
            with lifeline, contextlib.suppress(OSError):
                lifeline.shutdown(socket.SHUT_WR)
                lifeline.recv(1)
            process.wait()
        self._relay, self._keeper, self.machines = None, None, []

    def _start(
        self, settings: ClusterSettings, give_up: Callable[[], bool], invite: _Invite | None = None
    ) -> messages.Ready | messages.Refused:
        """With `invite`, it starts a head at `settings.address`, and passes on its address and its environment."""
        answer = self._start_once(settings, give_up, invite)
        # On a busy machine a raylet may give up while it starts.
        if isinstance(answer, messages.Refused) and "timed out during startup" in answer.message:
            return self._start_once(settings, give_up, invite)
        return answer

    def _start_once(
        self, settings: ClusterSettings, give_up: Callable[[], bool], invite: _Invite | None
    ) -> messages.Ready | messages.Refused:
        self._end_relay()
        gpus = self.local_gpus()
        self._log.parent.mkdir(parents=True, exist_ok=True)
        scratch: Path | None = None
        environment = {"RAY_NUM_REDIS_GET_RETRIES": "3", **os.environ}
        if self.embedded or invite:
            scratch, environment = prepare_embedded(gpus)
        (lifeline, keeper_end), (channel, relay_end) = socket.socketpair(), socket.socketpair()
        with keeper_end, relay_end, self._log.open("ab") as log:
            descriptors = [keeper_end.fileno(), relay_end.fileno()]
            process = subprocess.Popen(
                [sys.executable, "-m", "orchestrator.run.cluster.keeper", *map(str, descriptors), str(scratch or "")],
                cwd=messages.PACKAGE_PARENT,
                # Under `uv run`, Ray would upload the whole working folder.
                env={**environment, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self._keeper, self._relay = (process, lifeline), Connection(channel.detach())
        paths = {"the root": str(self._log), "the launch folder": str(Path.cwd())}
        try:
            self._relay.send(messages.Connect(settings, card_sizes(gpus, settings.gpu_memory), scratch, paths))
            deadline, has_answered = time.monotonic() + _START_SECONDS, False
            while not has_answered:
                has_answered = self._relay.poll(0.1)
                if invite and scratch and (scratch / HEAD_FILE).exists():
                    invite((scratch / HEAD_FILE).read_text(), environment)
                    invite = None
                if not has_answered and (give_up() or time.monotonic() > deadline):
                    return messages.Refused(f"it did not answer in time. Ray's output is in {self._log}.")
            answer: messages.Ready | messages.Refused = self._relay.recv()
        except (EOFError, OSError):
            return messages.Refused(f"{(last_lines(self._log) or ['it ended.'])[-1]} Ray's output is in {self._log}.")
        return answer


def least_demand(stage: StageSpec) -> Demand:
    return Demand(
        stage.resources, tuple(Service(s.name, s.resources, s.local) for s in stage.services if not s.optional)
    )


def _refuse_unreachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535:
        raise UsageError(f"cluster.address: expected HOST:PORT (Ray's default port is 6379) or auto, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _REACH_SECONDS).close()
    except OSError as error:
        raise UsageError(
            f"Cannot reach a Ray cluster at {address}: {error.strerror or error}. "
            "Check cluster.address and RAY_ADDRESS, or pass cluster=embedded to run on this machine."
        ) from None
