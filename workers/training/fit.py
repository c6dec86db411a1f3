"""The one training loop: steps, metrics, checkpoints and stopping."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from transformers import set_seed

from workers.models.policy import Policy, load_policy
from workers.stage.files import JsonObject
from workers.training import continuation
from workers.training.checkpoints import Checkpoint, Checkpoints
from workers.training.launch import is_main_process
from workers.training.learner import Learner
from workers.training.method import Method
from workers.training.metrics_log import MetricsLog
from workers.training.ranks import Ranks, process_group
from workers.training.schedule import learning_rate_at

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.training.settings import TrainingSettings


def train(
    settings: "TrainingSettings",
    build: Callable[[Policy, Ranks], Method],
    prepare: Callable[[Learner], None] | None = None,
) -> None:
    """Load the model and train it. `build` gives it the adapter to train, and returns the method.

    `prepare` may give the learner a state to start from. A checkpoint takes its place.
    """
    if is_main_process():
        continuation.reopen(settings)
    policy = load_policy(settings)
    with process_group(policy.device) as ranks:
        method = build(policy, ranks)
        learner = Learner(policy, ranks, settings.weight_decay, settings.max_grad_norm, settings.gradient_checkpointing)
        if prepare:
            prepare(learner)
        fit(learner, method, settings)


def fit(learner: Learner, method: Method, settings: "TrainingSettings") -> None:
    """Train, from the last checkpoint if there is one, and write the stage's adapter and result."""
    folder, policy, ranks = settings.output_dir, learner.policy, learner.ranks
    inputs = {"adapter": policy.artifact.digest, "data": method.data_digest}
    recipe = settings.keyed_values() | policy.source.fields() | inputs
    if ranks.all_gather([ranks.is_main and continuation.keep_if_finished(settings, recipe)])[0]:
        print(f"{folder} holds this run, finished. Delete it to train again.", flush=True)
        return
    total_steps = min(method.steps, settings.step_cap or method.steps)
    checkpoints = Checkpoints(settings, recipe, total_steps)
    found = _load(learner, method, continuation.find_start(settings, recipe, checkpoints))
    ranks.barrier()  # No rank may still be reading checkpoints when the main rank removes some.
    if ranks.is_main:
        checkpoints.remove_after(found)
        continuation.begin(settings, recipe, method, found)
        method.start(total_steps)
    ranks.barrier()  # Nor may one spend before a discarded run's spending is set aside.
    start = found or Checkpoint(0, {}, {}, {}, {"step": 0})
    withdrawn = method.go_on(start.step, total_steps)
    start = replace(start, method=method.state_dict())
    logged = start.step - 1 if start.unlogged else start.step
    with (
        MetricsLog(settings, logged, recipe, total_steps, withdrawn) if ranks.is_main else nullcontext() as log,
        method.running(start.step, total_steps),
        StopRequest() as stop,
    ):
        end = _Loop(learner, method, settings, total_steps, stop, log).run(start, checkpoints)
    if log:
        # Before `finish`, which may give the policy the weights of an earlier step.
        unlogged = log.last if method.missed_evaluation(end.step) else None
        checkpoints.save(replace(end, learner=learner.state_dict(), unlogged=unlogged), keep=1)
        result = method.finish()
        policy.save(folder, method.name)
        result |= {name: log.last[name] for name in method.result_metrics if name in log.last}
        result |= {"steps": end.step, "totals": end.totals, "device": policy.device.type, "recipe": recipe}
        continuation.finish(folder, policy.source.fields() | method.summary | result)


class Interrupted(BaseException):
    """Not an `Exception`, or a reward function's error handling would swallow it."""


class StopRequest:
    """Lets SIGTERM end a run at a point where its state is whole."""

    def __enter__(self) -> Self:
        self.made = self._interrupts = False
        self._previous = signal.signal(signal.SIGTERM, self._make)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._previous)

    @contextmanager
    def interrupting(self, allowed: bool) -> Iterator[None]:
        """Within this, a request raises `Interrupted` at once. Elsewhere it only sets `made`."""
        self._interrupts = allowed
        try:
            if allowed and self.made:
                raise Interrupted
            yield
        finally:
            self._interrupts = False

    def _make(self, *_: object) -> None:
        self.made = True
        if self._interrupts:
            self._interrupts = False
            raise Interrupted


@dataclass
class _Loop:
    """Goes from one whole state to the next, so that it can be stopped between any two."""

    learner: Learner
    method: Method
    settings: "TrainingSettings"
    total_steps: int
    stop: StopRequest
    log: MetricsLog | None
    save_seconds: float = 0.0

    def run(self, now: Checkpoint, checkpoints: Checkpoints) -> Checkpoint:
        settings, ranks = self.settings, self.learner.ranks
        saved, saved_at = now, time.monotonic()
        while now.unlogged or (now.step < self.total_steps and not self.method.stop_reason()):
            with suppress(Interrupted):
                now = self._after_step(now, now.unlogged) if now.unlogged else self._update(now)
            stopping = any(ranks.all_gather([self.stop.made]))
            due = time.monotonic() - saved_at >= settings.checkpoint_seconds
            due |= bool(settings.checkpoint_steps and now.step % settings.checkpoint_steps == 0)
            wanted = now.step > 0 and (stopping or (due and not now.unlogged))
            branches = now.step == checkpoints.branch_step and not now.unlogged
            if ranks.is_main and now is not saved and (wanted or branches):
                started = time.monotonic()
                checkpoints.save(replace(now, learner=self.learner.state_dict()))
                saved, saved_at = now, time.monotonic()
                self.save_seconds = saved_at - started
            if stopping:
                ranks.barrier()  # torchrun ends all ranks when one exits, so none may before the save.
                where = f"step {now.step} of {self.total_steps}"
                print(f"Stopped after {where}. The same command goes on from there.", flush=True)
                raise SystemExit(128 + signal.SIGTERM)
        return now

    def _update(self, now: Checkpoint) -> Checkpoint:
        learner, step, started = self.learner, now.step + 1, time.monotonic()
        set_seed(hash((self.settings.seed, step)) % 2**32)  # For whatever a user's reward draws.
        # A step may outlast the grace, so a lone process drops it. Ranks must keep pace, and finish it.
        with self.stop.interrupting(learner.ranks.world_size == 1):
            batch = self.method.batch(step, now.totals)
            metrics = learner.backward(batch.samples, batch.loss, batch.temperature)
        rate = learning_rate_at(self.settings, step, self.total_steps)
        learner.step(rate)
        row = {"step": step, "total_steps": self.total_steps, **metrics, "learning_rate": rate, **batch.metrics}
        totals = dict(now.totals)
        for name, count in batch.counts.items():
            row |= {f"progress/{name}": count, f"progress/total_{name}": totals.get(name, 0)}
            totals[name] = totals.get(name, 0) + count
        row["peak_memory_gb"] = max(learner.ranks.all_gather([learner.policy.peak_memory_bytes()])) / 1e9
        row |= {"time/step": time.monotonic() - started, "time/save_ckpt": self.save_seconds}
        self.save_seconds = 0.0
        if self.log:
            progress = self.method.progress(row)
            print(f"step {step}/{self.total_steps}  {progress}  {row['time/step']:.1f} s", flush=True)
        updated = Checkpoint(step, totals, {}, self.method.state_dict(), row)
        return updated if self.method.evaluates_at(step) else self._after_step(updated, row)

    def _after_step(self, now: Checkpoint, row: JsonObject) -> Checkpoint:
        set_seed(hash((self.settings.seed, now.step, 1)) % 2**32)
        with self.stop.interrupting(self.learner.ranks.world_size == 1 and self.method.evaluates_at(now.step)):
            metrics = self.method.after_step(now.step)
        if self.log and (now.step or metrics):
            self.log.append(row | {"total_steps": self.total_steps} | metrics)
        return replace(now, method=self.method.state_dict(), unlogged=None)


def _load(learner: Learner, method: Method, checkpoint: Checkpoint | None) -> Checkpoint | None:
    if checkpoint is None:
        return None
    learner.load_state_dict(checkpoint.learner)
    method.load_state_dict(checkpoint.method)
    print(f"Resuming after step {checkpoint.step}", flush=True)
    return replace(checkpoint, learner={})
