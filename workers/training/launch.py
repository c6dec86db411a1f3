"""Starts a training command again under torchrun when it has several GPUs."""

import os
import socket
import sys
from collections.abc import Callable
from typing import TypeVar

from workers.command import StageError
from workers.training.settings import TrainingSettings

SettingsT = TypeVar("SettingsT", bound=TrainingSettings)


def data_parallel(run: Callable[[SettingsT], None], module: str) -> Callable[[SettingsT], None]:
    def launch(settings: SettingsT) -> None:
        if settings.processes > 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
            _torchrun(module, settings.processes)
        else:
            run(settings)

    return launch


def _torchrun(module: str, ranks: int) -> None:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    os.environ["OMP_NUM_THREADS"] = str(max(1, int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1) // ranks))
    flags = ["--nnodes=1", f"--nproc-per-node={ranks}", f"--master-port={_port()}"]
    flags += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    # Whoever sends SIGTERM decides how long the ranks have to save. torchrun alone would allow 30 s.
    flags += ["--shutdown-timeout=3600"]
    try:
        run(parse_args([*flags, "-m", "--", module, *sys.argv[1:]]))  # type: ignore[no-untyped-call]
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        raise StageError(f"rank {rank} of {ranks} exited with code {failure.exitcode}. Its error is above.") from None


def _port() -> int:
    if given := os.environ.get("MASTER_PORT"):
        return int(given)
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
