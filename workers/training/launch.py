"""Starts a training command again under torchrun when it has several GPUs."""

import os
import sys
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from workers.stage.errors import StageError

if TYPE_CHECKING:  # The trainer benchmark uses the learner where pydantic is not installed.
    from workers.training.settings import TrainingSettings

SettingsT = TypeVar("SettingsT", bound="TrainingSettings")
RENDEZVOUS_VARIABLE = "WORKERS_INIT_METHOD"


def data_parallel(run: Callable[[SettingsT], None], module: str) -> Callable[[SettingsT], None]:
    def launch(settings: SettingsT) -> None:
        if settings.processes > 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
            _torchrun(module, settings.processes)
        else:
            run(settings)

    return launch


def is_main_process() -> bool:
    """Whether this is rank 0, for code that runs before the ranks have met."""
    return os.environ.get("RANK", "0") == "0"


def _torchrun(module: str, ranks: int) -> None:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    os.environ["OMP_NUM_THREADS"] = str(max(1, int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1) // ranks))
    # The ranks meet through files, because torch's TCP store listens on every interface, with no password.
    rendezvous = tempfile.TemporaryDirectory(prefix="ranks-")
    os.environ |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", RENDEZVOUS_VARIABLE: f"file://{rendezvous.name}/ranks"}
    flags = ["--nnodes=1", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    flags += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={rendezvous.name}/torchrun"]
    # Whoever sends SIGTERM decides how long the ranks have to save. torchrun alone would allow 30 s.
    flags += ["--shutdown-timeout=3600"]
    try:
        with rendezvous:
            run(parse_args([*flags, "-m", "--", module, *sys.argv[1:]]))  # type: ignore[no-untyped-call]
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        raise StageError(f"rank {rank} of {ranks} exited with code {failure.exitcode}. Its error is above.") from None
