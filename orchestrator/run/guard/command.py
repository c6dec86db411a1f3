"""What the driver sends to a guard, what comes back, and the environment that the command starts with."""

import math
import os
import random
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from orchestrator.records import Json
from orchestrator.run.keys.inputs import KeyedInput
from orchestrator.store.layout import ResultId, Root, SegmentPaths
from orchestrator.store.parts import Mailbox, part_lock, part_log, part_trace
from orchestrator.store.receipts import Attempt, FileRecords, Receipt

ATTEMPT_VARIABLE = "ORCHESTRATOR_ATTEMPT"
"""Names the attempt in the environment of all its processes, so that they can be found if their guard is killed."""
TOKEN_VARIABLE = "ORCHESTRATOR_SERVICE_TOKEN"
# These describe a machine, so on a cluster each node keeps its own.
_NODE_PREFIXES = ("RAY_", "NVIDIA_", "KUBERNETES_", "SLURM_", "SSH_", "XDG_")
_NODE_NAMES = {"HOSTNAME", "TMPDIR", "DISPLAY", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"}
# Above Ray's worker ports, and below those that the kernel hands out for outgoing connections.
_PORTS = range(20000, 29500)


@dataclass(frozen=True)
class ServiceRole:
    folder: Path
    """It lasts only while the service runs."""
    ready: str | None
    patience: float | None
    on_loopback: bool


@dataclass(frozen=True)
class UsedService:
    command: "Command"
    address: str
    is_keyed: bool = False


@dataclass(frozen=True)
class Command:
    attempt: Attempt
    marker: str
    """Random, and so this attempt's alone, whichever sweep or root it is in."""
    root: Root
    segment: SegmentPaths
    cwd: Path
    python: str
    launch_env: dict[str, str] = field(repr=False)
    stage_env: dict[str, str] = field(repr=False)
    secrets: list[str] = field(repr=False)
    cpus: float
    gpus: list[str] | None
    """None on a cluster, where Ray chooses them."""
    gpu_locks: list[Path]
    timeout: float | None
    idle_timeout: float | None
    grace: float
    preload: tuple[str, ...]
    service: ServiceRole | None
    """None for a stage."""
    services: list[UsedService]
    identity: Json
    inputs: tuple[KeyedInput, ...]
    resume_from: ResultId | None
    grows_from: Receipt | None
    """A shorter result, of which the folder starts as a copy."""
    upstream: list[tuple[Receipt, tuple[str, ...]]]
    """All that it builds on, each with its `disposable`."""
    used_folders: dict[str, Path]
    """Of the needs that are keyed only by some of their files."""
    needed_outputs: FileRecords
    named_paths: list[str]
    unkeyed_paths: list[str]
    cache_paths: list[str]
    scripts: list[str]
    version_covers: tuple[str, ...] | None
    """None without a `version`."""
    outputs: list[Path]
    disposable: tuple[str, ...]
    metrics: Path
    result_file: Path
    result_file_setting: str
    """The stage's `result`, with its symbols unfilled."""
    result_file_required: bool
    rank: int = 0
    """Which part of the attempt it is. They share its marker, so a request to stop reaches all."""

    @property
    def nodes(self) -> int:
        return self.attempt.nodes

    def parts(self) -> list["Command"]:
        """With the paths and names of each, but this one's variables."""
        return [self if rank == self.rank else replace(self, rank=rank) for rank in range(self.nodes)]

    @property
    def task_id(self) -> str:
        return f"{self.marker}-{self.rank}" if self.rank else self.marker

    @property
    def mailbox(self) -> Mailbox:
        return Mailbox.of(self.segment, self.marker)

    @property
    def result(self) -> ResultId:
        return ResultId.parse(self.attempt.result)

    @property
    def folder(self) -> Path:
        return self.service.folder if self.service else self.root.result_folder(self.result)

    @property
    def lock(self) -> Path:
        return self.folder.with_suffix(".lock") if self.service else part_lock(self.root, self.result, self.rank)

    @property
    def trace(self) -> Path:
        if self.service:
            return self.segment.services / f"{self.marker}.trace"
        return part_trace(self.root, self.result, self.rank)

    @property
    def threads(self) -> int:
        return max(1, math.floor(self.cpus))

    @property
    def fresh_start_request(self) -> Path:
        """A fork that cannot be the command after all writes why here. That is also a request to stop it."""
        return self.segment.stop_requests / f"{self.marker}.fresh_start"

    @property
    def cpus_file(self) -> Path:
        """While it exists, it says how many cores the command may use."""
        return self.segment.stop_requests / f"{self.marker}-cpus"

    @property
    def log(self) -> Path:
        return part_log(self.segment, self.attempt.id, self.rank)


Outcome = Receipt | Attempt | Literal["withdrawn", "edited"]
"""A success, a failure or a service's end, or why nothing ran: look it up again, or its inputs have changed."""


def command_environment(command: Command, gpus: list[str], port: int) -> dict[str, str]:
    inherited = command.launch_env
    if command.gpus is None:
        portable = {k: v for k, v in inherited.items() if k not in _NODE_NAMES and not k.startswith(_NODE_PREFIXES)}
        inherited = {**os.environ, **portable}
    return {
        "PYTHONUNBUFFERED": "1",
        # GPUs are found and locked by nvidia-smi's numbers. CUDA would count the fastest first.
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        **inherited,
        # So that `torchrun` and the like are found although the virtual environment is not activated.
        "PATH": f"{inherited.get('PATH', os.defpath)}{os.pathsep}{Path(command.python).parent}",
        "PWD": str(command.cwd),
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "OMP_NUM_THREADS": str(command.threads),
        **({} if gpus else {"ORCHESTRATOR_CPUS_FILE": str(command.cpus_file)}),
        **({} if command.service else {"ORCHESTRATOR_WORK_FILE": str(command.root.note(command.result, "work.json"))}),
        "MASTER_PORT": str(port),
        "PET_MASTER_PORT": command.stage_env.get("MASTER_PORT", str(port)),  # torchrun's name for it
        **command.stage_env,
        **_exempt_from_proxies(command.services, inherited | command.stage_env),
        ATTEMPT_VARIABLE: command.task_id,
    }


def _exempt_from_proxies(services: list[UsedService], environment: dict[str, str]) -> dict[str, str]:
    """Clusters often export a proxy, which cannot reach a service and must not see its token."""
    if not (services and any(name.lower() in ("http_proxy", "all_proxy") for name in environment)):
        return {}
    names = ("no_proxy", "NO_PROXY")
    hosts = [host for name in names for host in environment.get(name, "").split(",")]
    hosts += [used.address.removeprefix("http://").rpartition(":")[0].strip("[]") for used in services]
    return dict.fromkeys(names, "*" if "*" in hosts else ",".join(dict.fromkeys(filter(None, hosts))))


@contextmanager
def reserved_port(*, on_every_address: bool = False) -> Iterator[int]:
    """A free TCP port. Holding the UDP port of that number keeps other guards off it until the command binds it."""
    with socket.socket(type=socket.SOCK_DGRAM) as claim:
        for port in (random.choice(_PORTS) for _ in range(200)):
            try:
                with socket.socket() as probe:
                    probe.bind(("" if on_every_address else "127.0.0.1", port))
                claim.bind(("127.0.0.1", port))
            except OSError:
                continue
            yield port
            return
    raise OSError(f"no port is free between {_PORTS.start} and {_PORTS.stop}")
