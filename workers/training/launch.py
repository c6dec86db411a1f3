"""Starts a training command again under torchrun when it has several GPUs or nodes."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from workers.stage.errors import StageError
from workers.training.nodes import Rendezvous, rendezvous

if TYPE_CHECKING:  # The trainer benchmark uses the learner where pydantic is not installed.
    from workers.training.settings import TrainingSettings

SettingsT = TypeVar("SettingsT", bound="TrainingSettings")
RENDEZVOUS_VARIABLE = "WORKERS_RENDEZVOUS_FILE"


def data_parallel(run: Callable[[SettingsT], None], module: str) -> Callable[[SettingsT], None]:
    def launch(settings: SettingsT) -> None:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            return run(settings)
        # Or each node would train alone, in the one folder.
        if "ORCHESTRATOR_NODE_ADDRESS" in os.environ and (nodes := int(os.environ.get("NNODES", 1))) != settings.nodes:
            raise StageError(f"the stage has resources.nodes={nodes}, so its command needs --nodes {nodes}.")
        if settings.processes == 1:
            return run(settings)
        return _torchrun(module, settings.processes_per_node, settings.nodes, settings.output_dir)

    return launch


def is_main_process() -> bool:
    """Whether this is rank 0, for code that runs before the ranks have met."""
    return os.environ.get("RANK", "0") == "0"


def _torchrun(module: str, ranks: int, nodes: int = 1, folder: Path = Path()) -> None:
    """Run this node's `ranks`. `folder` is one that the nodes share."""
    from torch.distributed.elastic.multiprocessing.api import SignalException

    try:
        with rendezvous(nodes, folder) as meeting:
            _run_ranks(module, ranks, meeting)
    except SignalException as stop:
        sys.exit(128 + stop.sigval)


def _run_ranks(module: str, ranks: int, meeting: Rendezvous) -> None:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    os.environ.setdefault("GLOO_SOCKET_IFNAME", meeting.interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={meeting.interface}")  # Without the sign it would be a prefix.
    os.environ["OMP_NUM_THREADS"] = str(max(1, int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1) // ranks))
    os.environ |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", RENDEZVOUS_VARIABLE: str(meeting.file)}
    flags = ["--nnodes=1", "--node-rank=0", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    # Whoever sends SIGTERM decides how long the ranks have to save. torchrun alone would allow 30 s.
    flags += ["--shutdown-timeout=3600"]
    command = ["workers.training.rank_main", str(meeting.node), str(meeting.nodes), module, *sys.argv[1:]]
    try:
        with tempfile.TemporaryDirectory(prefix="torchrun-") as own:
            flags += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={own}/store"]
            run(parse_args([*flags, "-m", "--", *command]))  # type: ignore[no-untyped-call]
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode == 128 + signal.SIGTERM:  # The signal went to another node, and all the ranks have saved.
            sys.exit(failure.exitcode)
        which = f"rank {meeting.node * ranks + rank} of {meeting.nodes * ranks}"
        raise StageError(f"{which} exited with code {failure.exitcode}. Its error is above.") from None
