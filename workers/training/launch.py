"""Restarts a training command under torchrun when it has several GPUs."""

import os
import socket
import sys
from collections.abc import Callable
from typing import TypeVar

from workers.training.settings import TrainingSettings

SettingsT = TypeVar("SettingsT", bound=TrainingSettings)


def data_parallel(run: Callable[[SettingsT], None], module: str) -> Callable[[SettingsT], None]:
    def launch(settings: SettingsT) -> None:
        if settings.gpus <= 1 or "TORCHELASTIC_RUN_ID" in os.environ:
            run(settings)
            return
        ranks = int(settings.gpus)
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        defaults = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        # Whoever sent SIGTERM decides how long the ranks have to save. torchrun alone would allow 30 s.
        defaults["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "3600"
        threads = max(1, int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1) // ranks)
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={_port()}"]
        command += ["-m", "--", module, *sys.argv[1:]]
        os.execve(sys.executable, command, {**defaults, **os.environ, "OMP_NUM_THREADS": str(threads)})

    return launch


def _port() -> int:
    if given := os.environ.get("MASTER_PORT"):
        return int(given)
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
