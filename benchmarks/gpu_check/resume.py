"""A run of the stages' loop that is killed and resumed, beside one that was left alone."""

import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.gpu_check.bench import Bench, release_memory, short_name
from benchmarks.gpu_check.naive import flat, limit, relative_error
from benchmarks.gpu_check.table import Row, attempt, within
from workers.data.problem import read_split
from workers.methods.sft import Supervised
from workers.models.tuning import Tuning
from workers.stage.files import read_jsonl
from workers.training.fit import fit
from workers.training.learner import Learner
from workers.training.method import Batch
from workers.training.ranks import Ranks
from workers.training.recipe import Growth

STEPS, SAVED_AFTER, KILLED_IN = 5, 2, 4
# A GPU's kernels add in no fixed order, and two runs that happen to agree do not show how far a third may drift.
_DRIFT = {"cpu": 0.0, "cuda": 0.1}
# Other ranks add in another order too, and AdamW makes a whole step of a gradient that is only rounding.
_DRIFT_OVER_RANKS = 0.01


def run(bench: Bench) -> Iterator[Row]:
    for dtype in bench.dtypes:
        yield from attempt(short_name(dtype), _compare("SFT", bench, dtype, "lora"))
    others: dict[str, Tuning] = {"full SFT of a miniature": "full", "QLoRA SFT of a miniature": "qlora"}
    for name, tuning in others.items():
        if why := (small := bench.miniature()).why_not(tuning):
            yield Row(name, "skipped", note=why)
        else:
            yield from attempt(name, _compare(name, small, bench.dtypes[0], tuning))


def _compare(name: str, bench: Bench, dtype: torch.dtype, tuning: Tuning) -> Iterator[Row]:
    killed = bench.folder / f"killed-{tuning}-{short_name(dtype)}"
    release_memory()
    child = subprocess.run([sys.executable, "-m", __name__, bench.folder, bench.device, str(dtype), tuning, killed])
    if child.returncode != -signal.SIGKILL:
        raise RuntimeError(f"the run that was to be killed exited with code {child.returncode}")
    yield from compare_resumed(f"{short_name(dtype)} {name} after SIGKILL", bench, dtype, tuning, killed)


def compare_resumed(
    label: str, bench: Bench, dtype: torch.dtype, tuning: Tuning, killed: Path, *, same_ranks: bool = True
) -> Iterator[Row]:
    """`killed` is the folder of `train_until_killed`."""
    states: dict[int, list[Any]] = {}
    resumed = _train(
        bench, dtype, tuning, killed, lambda step, learner: states.setdefault(step, _leaves(learner.state_dict()))
    )
    logged = [row["step"] for row in read_jsonl(killed / "metrics.jsonl")]
    sound = min(states) == SAVED_AFTER + 1 and logged == list(range(1, STEPS + 1))
    note = "" if sound else f"logged {logged}"
    yield Row(f"{label}: first step", "ok" if sound else "MISMATCH", str(min(states)), str(SAVED_AFTER + 1), note)
    if same_ranks:
        pairs = zip(states[min(states)], torch.load(killed / "state.pt"), strict=True)
        changed = sum(not (torch.equal(a, b.cpu()) if isinstance(a, torch.Tensor) else a == b) for a, b in pairs)
        yield Row(f"{label}: restored state", "MISMATCH" if changed else "ok", f"{changed} differ", "bit for bit")

    expected, repeated = (
        _train(bench, dtype, tuning, killed.with_name(f"{name}-beside-{killed.name}"), lambda step, learner: None)
        for name in ("whole", "again")
    )
    allowed = limit(relative_error(repeated, expected)) + _DRIFT[bench.device] + _DRIFT_OVER_RANKS * (not same_ranks)
    yield within(f"{label}: whole update", relative_error(resumed, expected), allowed)


def train_until_killed(bench: Bench, dtype: torch.dtype, tuning: Tuning, folder: Path, ranks: Ranks | None) -> None:
    def before_step(step: int, learner: Learner) -> None:
        if step == SAVED_AFTER + 1 and not ranks:
            torch.save(_leaves(learner.state_dict()), folder / "state.pt")
        if step == KILLED_IN:
            learner.ranks.barrier()
            signal.raise_signal(signal.SIGKILL)

    _train(bench, dtype, tuning, folder, before_step, ranks)


def _train(
    bench: Bench,
    dtype: torch.dtype,
    tuning: Tuning,
    folder: Path,
    before_step: Callable[[int, Learner], object],
    ranks: Ranks | None = None,
) -> torch.Tensor:
    """Returns how far the weights have moved, in fp32."""

    class Watched(Supervised):
        def batch(self, step: int, totals: Mapping[str, float]) -> Batch:
            before_step(step, learner)
            return super().batch(step, totals)

    policy = bench.policy(dtype, tuning=tuning, ranks=ranks)
    learner = Learner(policy, ranks or Ranks())
    start = flat(learner.parameters.values())
    settings: Any = SimpleNamespace(
        output_dir=folder,
        keyed_values=dict,
        growth=Growth(),
        seed=0,
        step_cap=STEPS,
        learning_rate=1e-4,
        schedule="linear",
        min_learning_rate=0.0,
        warmup_ratio=0.0,
        warmup_steps=0,
        checkpoint_steps=SAVED_AFTER,
        checkpoint_seconds=float("inf"),
        keep_checkpoints=2,
        wandb_project=None,
        mlflow_experiment=None,
        tensorboard=False,
    )
    fit(learner, Watched(policy, read_split(bench.folder, "sft"), epochs=STEPS, batch_size=4, seed=0), settings)
    return flat(learner.parameters.values()) - start


def _leaves(state: Any) -> list[Any]:
    """A copy on the CPU of every value in a learner's state."""
    if isinstance(state, dict):
        return [leaf for name in sorted(state, key=str) for leaf in _leaves(state[name])]
    if isinstance(state, list | tuple):
        return [leaf for item in state for leaf in _leaves(item)]
    return [state.cpu().clone() if isinstance(state, torch.Tensor) else state]


def _main(inputs: str, device: str, dtype: str, tuning: Any, output: str) -> None:
    bench = Bench(Path(inputs), device, every_dtype=True)
    train_until_killed(bench, getattr(torch, dtype.removeprefix("torch.")), tuning, Path(output), None)


if __name__ == "__main__":
    _main(*sys.argv[1:])
