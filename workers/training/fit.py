"""The one training loop: steps, metrics, checkpoints and stopping."""

import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from transformers import set_seed

from workers.files import read_result, write_result
from workers.models.sample import Sample
from workers.training.checkpoints import Checkpoint, Checkpoints, MetricsLog
from workers.training.learner import Learner
from workers.training.losses import Loss
from workers.training.order import learning_rate_at
from workers.training.settings import TrainingSettings
from workers.training.stopping import Interrupted, stop_on_sigterm


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    loss: Loss
    counts: dict[str, float]
    """Logged as `progress/<name>`, and added up over the run as `progress/total_<name>`."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    temperature: float = 1.0
    """The one at which the samples were drawn."""


class Method(Protocol):
    """A way to train: it says what to learn from at each step."""

    steps: int
    data_digest: str
    """Stands for the data, so that no run resumes from the checkpoint of another."""
    figures: dict[str, Any]
    """What the result says about the data."""

    def batch(self, step: int, totals: Mapping[str, float]) -> Batch:
        """The same on every rank, and decided by the settings, the step and the weights alone."""


def fit(learner: Learner, method: Method, settings: TrainingSettings) -> None:
    """Train, from the last checkpoint if there is one, and write the stage's adapter and result."""
    folder, policy = settings.output_dir, learner.policy
    recipe = (
        settings.recipe() | policy.source.figures() | {"adapter": policy.adapter_digest, "data": method.data_digest}
    )
    checkpoints = Checkpoints(folder, recipe, settings.keep_checkpoints)
    finished = (folder / "result.json").exists() and read_result(folder).get("recipe") == recipe
    # One view for all ranks, taken before any of them writes.
    if learner.ranks.gather([finished])[0]:
        print(f"{folder} holds this run, finished. Delete it to train again.", flush=True)
        return
    total_steps = min(method.steps, settings.step_cap or method.steps)
    totals, last = _train(learner, method, settings, checkpoints, total_steps)
    if learner.ranks.leads:
        policy.save_adapter(folder / "adapter")
        figures: dict[str, Any] = {name: last[name] for name in ("loss", "reward/all/mean") if name in last}
        figures |= {"steps": total_steps, "totals": totals, "device": policy.device.type, "recipe": recipe}
        write_result(folder, policy.source.figures() | method.figures | figures)
        checkpoints.remove()


def _train(
    learner: Learner, method: Method, settings: TrainingSettings, checkpoints: Checkpoints, total_steps: int
) -> tuple[dict[str, float], dict[str, Any]]:
    """Returns the run's totals and its last row of metrics."""
    ranks = learner.ranks
    done, totals = _resume(learner, checkpoints)
    ranks.wait()  # No rank may still be reading checkpoints when the leader removes some.
    log = None
    if ranks.leads:
        (settings.output_dir / "result.json").unlink(missing_ok=True)
        log = MetricsLog(settings.output_dir, done)
    saved_step, saved_at = done, time.monotonic()
    with stop_on_sigterm() as stop:
        while done < total_steps:
            step, started = done + 1, time.monotonic()
            set_seed(hash((settings.seed, step)) % 2**32)  # For whatever a user's reward draws.
            try:
                # A step may outlast the grace, so a lone process drops it. Ranks must keep pace, and finish it.
                with stop.interrupting(ranks.count == 1):
                    batch = method.batch(step, totals)
                    figures = learner.backward(batch.samples, batch.loss, batch.temperature)
            except Interrupted:
                pass
            else:
                rate = learning_rate_at(settings, step, total_steps)
                learner.step(rate)
                row = {"step": step, "total_steps": total_steps, **figures, "learning_rate": rate, **batch.metrics}
                for name, count in batch.counts.items():
                    row |= {f"progress/{name}": count, f"progress/total_{name}": totals.get(name, 0)}
                    totals[name] = totals.get(name, 0) + count
                done = step
                if log:
                    log.append(row | {"time/step": time.monotonic() - started})
                    print(_progress(log.last), flush=True)

            stopping = any(ranks.gather([stop.made]))
            due = time.monotonic() - saved_at >= settings.checkpoint_seconds
            due |= bool(settings.checkpoint_steps and done % settings.checkpoint_steps == 0)
            if ranks.leads and done > saved_step and (stopping or due):
                checkpoints.save(Checkpoint(done, totals, learner.state()))
                saved_step, saved_at = done, time.monotonic()
            if stopping:
                ranks.wait()  # torchrun ends all ranks when one exits, so none may before the save.
                print(f"Stopped after step {done} of {total_steps}. The same command goes on from there.", flush=True)
                raise SystemExit(128 + signal.SIGTERM)
    return totals, log.last if log else {}


def _resume(learner: Learner, checkpoints: Checkpoints) -> tuple[int, dict[str, float]]:
    checkpoint = checkpoints.latest()
    if checkpoint is None:
        return 0, {}
    learner.restore(checkpoint.learner)
    print(f"Resuming after step {checkpoint.step}", flush=True)
    return checkpoint.step, checkpoint.totals


def _progress(row: dict[str, Any]) -> str:
    reward = row.get("reward/all/mean")
    figure = f"loss {row['loss']:.4f}" if reward is None else f"reward {reward:.3f}"
    return f"step {row['step']}/{row['total_steps']}  {figure}  {row['time/step']:.1f} s"
