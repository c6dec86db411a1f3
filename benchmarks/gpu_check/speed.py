"""The time of SFT and GRPO steps beside the plain loop's."""

from collections.abc import Iterator

from transformers import set_seed

from benchmarks.gpu_check.bench import Bench, release_memory, short_name
from benchmarks.gpu_check.table import Row, attempt
from benchmarks.our_loop import OurLoop
from benchmarks.peers.job import Job
from benchmarks.peers.plain_loop import PlainLoop
from benchmarks.trainer import Side, difference

TARGETS = {"SFT": 1.3, "GRPO": 2.0}


def run(bench: Bench) -> Iterator[Row]:
    for name, job in bench.jobs().items():
        label = f"{short_name(bench.dtypes[0])} {name} step"
        yield from attempt(label, _compare(label, job, TARGETS[name]))


def _compare(label: str, job: Job, target: float) -> Iterator[Row]:
    release_memory()
    ours = _timed(OurLoop(job), job)
    release_memory()
    plain = _timed(loop := PlainLoop(job, backs_off=True), job)
    times = f"{ours.seconds:.3f} s", f"plain {plain.seconds:.3f} s"
    # In half precision the sides' weights drift apart, and the plain loop skips a step that overflows.
    if found := difference(job, ours, plain, same_losses=1 if job.device == "cuda" else job.steps):
        yield Row(label, "MISMATCH", *times, f"not the same work: {found}")
        return
    speed = plain.seconds / ours.seconds
    note = f"{speed:.2f}x, target {target}x; plain takes up to {loop.micro_batch_rows} rows a pass"
    yield Row(label, "ok" if speed >= target else "slow", *times, note)


def _timed(loop: OurLoop | PlainLoop, job: Job) -> Side:
    """A side's time is its median, which leaves out the first step's warm-up."""
    set_seed(0)
    return Side([loop.step() for _ in range(job.steps)], process_bytes=0)
