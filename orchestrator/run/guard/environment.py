"""The variables that a command starts with."""

import math
import os
import random
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.run.command import ATTEMPT_VARIABLE, Command

# These describe a machine, so on a cluster each node keeps its own.
_NODE_PREFIXES = ("RAY_", "NVIDIA_", "KUBERNETES_", "SLURM_", "SSH_", "XDG_")
_NODE_NAMES = {"HOSTNAME", "TMPDIR", "DISPLAY", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"}
# Above Ray's worker ports, and below those that the kernel hands out for outgoing connections.
_PORTS = range(20000, 29500)


def command_environment(command: Command, gpus: list[str], port: int) -> dict[str, str]:
    inherited = command.launch_env
    if command.on_cluster:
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
        "OMP_NUM_THREADS": str(max(1, math.floor(command.cpus))),
        "MASTER_PORT": str(port),
        "PET_MASTER_PORT": command.stage_env.get("MASTER_PORT", str(port)),  # torchrun's name for it
        **command.stage_env,
        ATTEMPT_VARIABLE: command.marker,
    }


@contextmanager
def reserved_port() -> Iterator[int]:
    """A free TCP port. Holding the UDP port of that number keeps other guards off it until the command binds it."""
    with socket.socket(type=socket.SOCK_DGRAM) as claim:
        for port in (random.choice(_PORTS) for _ in range(200)):
            try:
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
                claim.bind(("127.0.0.1", port))
            except OSError:
                continue
            yield port
            return
    raise OSError(f"no port is free between {_PORTS.start} and {_PORTS.stop}")
