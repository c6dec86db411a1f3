"""The one training loop: steps, metrics, checkpoints and stopping."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import TYPE_CHECKING, Self

from transformers import set_seed

from workers.models.devices import choose_device
from workers.models.policy import Policy
from workers.stage.errors import StageError
from workers.stage.files import JsonObject
from workers.stage.work import report_work
from workers.training import continuation
from workers.training.checkpoints import Checkpoint, Checkpoints
from workers.training.launch import is_main_process
from workers.training.learner import Learner
from workers.training.method import Method
from workers.training.metrics_log import MetricsLog
from workers.training.ranks import Ranks, process_group
from workers.training.schedule import learning_rate_at
from workers.training.start import Start
from workers.training.workload import Workload

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.training.settings import TrainingSettings


def train(
    settings: "TrainingSettings",
    start: Start,
    build: Callable[[Policy, Ranks], Method],
    prepare: Callable[[Learner], None] | None = None,
) -> None:
    """Load the model and train it. `build` returns the method.

    `prepare` may give the learner a state to start from. A checkpoint takes its place.
    """
    if is_main_process():
        continuation.reopen(settings)
    device = choose_device(settings.device)
    with process_group(device) as ranks:
        policy = start.load(settings, ranks, device)
        method = build(policy, ranks)
        learner = Learner(policy, ranks, settings.weight_decay, settings.max_grad_norm, settings.gradient_checkpointing)
        if prepare:
            prepare(learner)
        fit(learner, method, settings)


def fit(learner: Learner, method: Method, settings: "TrainingSettings") -> None:
    """Train, from the last checkpoint if there is one, and write the stage's weights and result."""
    folder, policy, ranks = settings.output_dir, learner.policy, learner.ranks
    inputs = {"adapter": policy.artifact.digest, "data": method.data_digest}
    inputs |= {} if policy.tuning == "lora" else {"tuning": policy.tuning}
    recipe = settings.keyed_values() | policy.source.fields() | inputs
    if ranks.all_gather([ranks.is_main and continuation.keep_if_finished(settings, recipe)])[0]:
        print(f"{folder} holds this run, finished. Delete it to train again.", flush=True)
        return
    total_steps = min(method.steps, settings.step_cap or method.steps)
    checkpoints = Checkpoints(settings, recipe, total_steps)
    found = _load(learner, method, continuation.find_start(settings, recipe, checkpoints))
    # Also a barrier: no rank may still be reading checkpoints when the main rank removes some.
    if len(set(ranks.all_gather([found and found.step]))) > 1:
        raise StageError(f"the nodes see different checkpoints in {folder}: their shared storage lags. Run it again.")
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
        loop = _Loop(learner, method, settings, total_steps, stop, log)
        end = loop.run(start, checkpoints)
    # Before `finish`, which may give the policy the weights of an earlier step.
    unlogged = log.last if log and method.missed_evaluation(end.step) else None
    _save(learner, checkpoints, replace(end, unlogged=unlogged), keep=1)
    policy.gather(keep=ranks.is_main)
    if log:
        result = method.finish()
        policy.save(folder, method.name)
        result |= {name: log.last[name] for name in method.result_metrics if name in log.last}
        result |= {"steps": end.step, "totals": end.totals, "device": policy.device.type, "recipe": recipe}
        continuation.finish(folder, policy.source.fields() | method.summary | result)
        if loop.workload.steps or not end.step:  # Or an earlier attempt did all the work.
            grows = "max_steps" if getattr(settings, "max_steps", None) == method.steps else "epochs"
            report_work(loop.workload.work(method, end.step, grows))


class Interrupted(BaseException):
    """Not an `Exception`, or a reward function's error handling would swallow it."""


class StopRequest:
    """Lets SIGTERM end a run at a point where its state is whole."""

    def __enter__(self) -> Self:
        self.made = self._interrupts = False
        self._afterwards = signal.signal(signal.SIGTERM, self._make)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._afterwards)

    def ignore_later_requests(self) -> None:
        """For a process that is about to exit, and must first close its logs and records."""
        self._afterwards = signal.SIG_IGN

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
    workload: Workload = field(default_factory=Workload)

    def run(self, now: Checkpoint, checkpoints: Checkpoints) -> Checkpoint:
        settings, ranks = self.settings, self.learner.ranks
        saved, saved_at = now, time.monotonic()
        while now.unlogged or (now.step < self.total_steps and not self.method.stop_reason()):
            with suppress(Interrupted):
                now = self._after_step(now, now.unlogged) if now.unlogged else self._update(now)
            own = self.stop.made, time.monotonic() - saved_at >= settings.checkpoint_seconds
            stopping, due = map(any, zip(*ranks.all_gather([own]), strict=True))
            due |= bool(settings.checkpoint_steps and now.step % settings.checkpoint_steps == 0)
            wanted = now.step > 0 and (stopping or (due and not now.unlogged))
            branches = now.step == checkpoints.branch_step and not now.unlogged
            if now is not saved and (wanted or branches):
                started = time.monotonic()
                _save(self.learner, checkpoints, now)
                saved, saved_at = now, time.monotonic()
                self.save_seconds = saved_at - started
            if stopping:
                if ranks.world_size > 1:  # Another node's signal began this stop, and this node's may be yet to come.
                    self.stop.ignore_later_requests()
                ranks.barrier()  # torchrun ends all ranks when one exits.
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
            updates = [learner.backward(*batch.updates[0])]
        rate = learning_rate_at(self.settings, step, self.total_steps)
        learner.step(rate)
        for terms in batch.updates[1:]:  # The weights have moved, so the step can no longer be dropped.
            updates.append(learner.backward(*terms))
            learner.step(rate)
        metrics = _over_updates(updates)
        row = {"step": step, "total_steps": self.total_steps, **metrics, "learning_rate": rate, **batch.metrics}
        totals = dict(now.totals)
        for name, count in batch.counts.items():
            row |= {f"progress/{name}": count, f"progress/total_{name}": totals.get(name, 0)}
            totals[name] = totals.get(name, 0) + count
        row["peak_memory_gb"] = max(learner.ranks.all_gather([learner.policy.peak_memory_bytes()])) / 1e9
        self.workload.steps.append(time.monotonic() - started)
        row |= {"time/step": self.workload.steps[-1], "time/save_ckpt": self.save_seconds}
        self.save_seconds = 0.0
        if self.log:
            progress = self.method.progress(row)
            print(f"step {step}/{self.total_steps}  {progress}  {row['time/step']:.1f} s", flush=True)
        updated = Checkpoint(step, totals, {}, self.method.state_dict(), row)
        return updated if self.method.evaluates_at(step) else self._after_step(updated, row)

    def _after_step(self, now: Checkpoint, row: JsonObject) -> Checkpoint:
        set_seed(hash((self.settings.seed, now.step, 1)) % 2**32)
        evaluates, started = self.method.evaluates_at(now.step), time.monotonic()
        with self.stop.interrupting(self.learner.ranks.world_size == 1 and evaluates):
            metrics = self.method.after_step(now.step)
        if evaluates:
            self.workload.evaluations.append(time.monotonic() - started)
        if self.log and (now.step or metrics):
            self.log.append(row | {"total_steps": self.total_steps} | metrics)
        return replace(now, method=self.method.state_dict(), unlogged=None)


def _over_updates(updates: list[dict[str, float]]) -> dict[str, float]:
    means = {name: fmean(own[name] for own in updates if name in own) for each in updates for name in each}
    # Only until the first update is the gap to the sampler the sampler's own.
    return means | {name: value for name, value in updates[0].items() if name == "logprob_mismatch"}


def _save(learner: Learner, checkpoints: Checkpoints, now: Checkpoint, keep: int | None = None) -> None:
    """Called on every rank."""
    ranks = learner.ranks
    if learner.policy.sharding:
        checkpoints.save_shard(now.step, ranks.rank, ranks.world_size, learner.state_dict())
        ranks.barrier()
    if ranks.is_main:
        state = {"shards": ranks.world_size} if learner.policy.sharding else learner.state_dict()
        checkpoints.save(replace(now, learner=state), keep)
    ranks.barrier()  # Or the main rank might clear away another's next shard.


def _load(learner: Learner, method: Method, checkpoint: Checkpoint | None) -> Checkpoint | None:
    if checkpoint is None:
        return None
    learner.load_state_dict(checkpoint.learner)
    method.load_state_dict(checkpoint.method)
    print(f"Resuming after step {checkpoint.step}", flush=True)
    return replace(checkpoint, learner={})
