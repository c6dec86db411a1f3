"""Full weights and an adapter, sharded over two ranks that have uneven work: two GPUs, or two processes on a CPU."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.gpu_check import memory, resume
from benchmarks.gpu_check.bench import Bench, release_memory, short_name
from benchmarks.gpu_check.naive import Naive, flat, limit, relative_error
from benchmarks.gpu_check.table import Row, attempt, within
from benchmarks.gpu_check.works import ROWS
from workers.models.devices import choose_device
from workers.models.sharding import whole
from workers.models.tuning import Tuning
from workers.training.launch import RENDEZVOUS_VARIABLE
from workers.training.learner import Learner
from workers.training.nodes import LOOPBACK
from workers.training.ranks import Ranks, process_group

RANKS = 2
_TUNINGS: tuple[Tuning, ...] = ("lora", "full")
# One rank gets the short rows, and so has fewer passes.
_SAMPLES, _PASS_TOKENS = ROWS.samples()[:7], 400


def run(bench: Bench) -> Iterator[Row]:
    if bench.device == "cuda" and torch.cuda.device_count() < RANKS:
        yield Row("", "skipped", note=f"it takes {RANKS} GPUs")
    elif why := bench.why_not("full"):
        yield Row("", "skipped", note=why)
    else:
        yield from attempt("", _compare(bench))


def _compare(bench: Bench) -> Iterator[Row]:
    dtype, small = bench.dtypes[0], bench.miniature()
    _run_ranks(bench)
    for tuning in _TUNINGS:
        label = f"{short_name(dtype)} {tuning} on {RANKS} ranks"
        exact, rounded = (
            Naive(bench, each, tuning).backward(_SAMPLES, 1.0).gradient for each in (torch.float32, dtype)
        )
        gradient, peak = torch.load(bench.folder / f"sharded-{tuning}.pt", mmap=True)
        yield within(f"{label}: gradient", relative_error(gradient, exact), limit(relative_error(rounded, exact)))
        footprint = replace(memory.footprint_of(bench, tuning), shards=RANKS)
        yield memory.row(f"{label}: memory", memory.training_estimate(footprint, _PASS_TOKENS, True), peak)
    label = f"{short_name(dtype)} miniature, resumed on 1 rank"
    yield from resume.compare_resumed(label, small, dtype, "full", small.folder / "sharded", same_ranks=False)


def _run_ranks(bench: Bench) -> None:
    release_memory()
    with tempfile.TemporaryDirectory() as rendezvous, ExitStack() as stack:
        common = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
        common |= {"TORCHELASTIC_RUN_ID": "check", RENDEZVOUS_VARIABLE: f"{rendezvous}/ranks"}
        processes = []
        for rank in map(str, range(RANKS)):
            environment = common | {"WORLD_SIZE": str(RANKS), "RANK": rank, "LOCAL_RANK": rank}
            processes.append(
                subprocess.Popen([sys.executable, "-m", __name__, bench.folder, bench.device], env=environment)
            )
            stack.callback(processes[-1].kill)
        for process in processes:
            if process.wait() != -signal.SIGKILL:
                raise RuntimeError(f"a rank that was to be killed exited with code {process.returncode}")


def _be_a_rank(folder: str, device: str) -> None:
    bench = Bench(Path(folder), device, every_dtype=True)
    with process_group(choose_device(device)) as ranks:
        for tuning in _TUNINGS:
            _save_gradient(bench, tuning, Ranks(ranks.rank, ranks.world_size))
        small = bench.miniature()
        resume.train_until_killed(small, bench.dtypes[0], "full", small.folder / "sharded", ranks)


def _save_gradient(bench: Bench, tuning: Tuning, ranks: Ranks) -> None:
    policy = bench.policy(bench.dtypes[0], tuning=tuning, ranks=ranks, micro_batch_tokens=_PASS_TOKENS)
    learner = Learner(policy, ranks, max_grad_norm=1e9, gradient_checkpointing=True)
    learner.backward(ROWS.term(_SAMPLES))
    learner.step(0.0)  # AdamW's moments exist from here on, and no weight has moved.
    if bench.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    learner.backward(ROWS.term(_SAMPLES))
    peak = torch.cuda.max_memory_allocated() if bench.device == "cuda" else None
    trained = [weight for _, weight in sorted(policy.model.named_parameters()) if weight.requires_grad]
    gradient = flat(whole(weight.grad) for weight in trained)
    if ranks.is_main:
        torch.save((gradient, peak), bench.folder / f"sharded-{tuning}.pt")
    ranks.barrier()


if __name__ == "__main__":
    _be_a_rank(*sys.argv[1:])
