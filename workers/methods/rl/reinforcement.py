"""The method that learns from its own episodes: it samples a step's groups, and an objective makes a batch of them."""

import hashlib
import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from workers.data.problem import Problem
from workers.envs.registry import Resources
from workers.methods.rl.actor import Actor
from workers.methods.rl.alerts import RewardAlerts
from workers.methods.rl.environments import Environment, EvalTask
from workers.methods.rl.evaluation import Evaluator
from workers.methods.rl.imitation import Imitation
from workers.methods.rl.metrics import batch_metrics, remove_transcripts_after, write_transcripts
from workers.methods.rl.objective import Graded, Objective
from workers.methods.rl.records import RunRecord, write_report
from workers.methods.rl.rollouts import Rollouts
from workers.methods.rl.settings import RlSettings
from workers.methods.rl.shortfalls import shortfall_notes
from workers.methods.rl.stopping import EarlyStopping
from workers.methods.rl.unused import unused_notes
from workers.methods.rl.workload import TimedBatch, uncapped_factors
from workers.models.policy import Policy
from workers.sampling.uncapped import demonstrated_lengths
from workers.stage.files import JsonObject
from workers.stage.work import Guess
from workers.training.continuation import started_afresh
from workers.training.loss import Term
from workers.training.method import Batch, Method, Metrics, State, data_digest
from workers.training.ranks import Ranks

_PAID_AGAIN = (
    "RL started afresh and paid for its calls again: it could not go on from the shorter run in its folder. "
    "That run's spending does not count towards this one's."
)


class Reinforcement(Method):
    name = "rl"
    result_metrics = ("loss", "reward/all/mean")

    def __init__(
        self,
        settings: RlSettings,
        policy: Policy,
        ranks: Ranks,
        objective_type: type[Objective],
        training: Sequence[Environment],
        tasks: Sequence[EvalTask],
        demonstrations: Sequence[Problem],
        resources: Resources,
        record: RunRecord,
        alerts: RewardAlerts,
    ) -> None:
        self._settings, self._policy, self._ranks = settings, policy, ranks
        self._resources, self._record, self._alerts = resources, record, alerts
        self._rollouts = Rollouts(settings, policy, ranks, training)
        self._objective = objective_type(settings, policy, ranks)
        self._evaluator = Evaluator(tasks, settings, policy, ranks)
        self._stopping = EarlyStopping(settings, resources, ranks)
        self._actor = Actor(settings, policy, ranks, resources)
        self._imitation = Imitation(settings, policy, demonstrations) if demonstrations else None
        self._notes = unused_notes(settings) + (self._imitation.notes if self._imitation else [])

        problems = [problem for environment in training for problem in environment.problems]
        is_untaught = settings.step_cap and not getattr(settings, "init", None)  # The cap has cut SFT short too.
        self._taught = demonstrated_lengths(problems, policy.renderer) if is_untaught else []
        self._timed: list[TimedBatch] = []
        self._steps_in_an_epoch = self._rollouts.rows / settings.groups_in_a_round
        self.steps, self.data_digest = settings.max_steps, data_digest([*problems, *demonstrations])
        if settings.epochs:
            self.steps = max(1, math.ceil(round(settings.epochs * self._steps_in_an_epoch, 6)))
        if teacher := self._objective.teacher:
            identity = f"{self.data_digest} {teacher.source.id} {teacher.source.revision}"
            self.data_digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self.summary = {
            "method": settings.method,
            "rows": self._rollouts.rows,
            "rows_too_long": len(problems) - self._rollouts.rows,
            "sampler": self._actor.choice.name,
            "trained_splits": sorted({options.split for options in settings.environments.values()}),
            "teacher": teacher.source.id if teacher else None,
        }

    def start(self, total_steps: int) -> None:
        for note in self._notes:
            print(f"Note: {note}", flush=True)
        self._record.start(self._policy, total_steps, self.summary["teacher"], self.summary["sampler"])

    def discard_shorter_run(self) -> None:
        self._resources.set_aside()

    def go_on(self, done: int, total_steps: int) -> Metrics:
        self._total_steps, self._done, self._resumed_after = total_steps, done, done
        if self._ranks.is_main:
            remove_transcripts_after(self._settings.output_dir, done)
        self._alerts.go_on(done, total_steps)
        return self._evaluator.withdraw(done, self._last_step(done))

    @contextmanager
    def running(self, done: int, total_steps: int) -> Iterator[None]:
        if self._ranks.is_main and (done or not self.evaluates_at(0)):
            self._resources.amend_metrics()  # The rows after the checkpoint are gone, but what they used stays used.
        with self._actor.running(done):
            self.summary["sampler"] = self._actor.choice.name  # vLLM may have failed to start.
            self._record.amend({"sampler": self.summary["sampler"]})
            try:
                yield
            finally:
                self._resources.close()  # Episodes may still be under way, and nothing will be learned from them.
        self._resources.drain()
        self._ranks.barrier()

    def batch(self, step: int, totals: Mapping[str, float]) -> Batch:
        settings, objective = self._settings, self._objective
        pace, started = self._actor.pace, time.monotonic()
        replied = pace.reply_seconds if pace else 0.0
        chosen = self._rollouts.select(self._actor, step, self._total_steps, objective.distinct_rollouts)
        temperature = settings.temperature_at(step, self._total_steps)
        graded, metrics = objective.grade(chosen.batch, temperature, chosen.rejected)
        if settings.step_cap or settings.token_cap:
            seconds = time.monotonic() - started
            self._timed.append(TimedBatch.of(graded, seconds, pace.reply_seconds - replied if pace else seconds))
        by_environment: dict[str, list[list[Graded]]] = {name: [] for name in settings.environments}
        for group, members in zip(chosen.batch, graded, strict=True):
            by_environment[group.environment].append(members)
        if self._ranks.is_main and settings.transcript_steps and (step == 1 or step % settings.transcript_steps == 0):
            write_transcripts(settings.output_dir, step, by_environment)

        self._stopping.observe(chosen, step, self._total_steps, totals)
        self._alerts.observe([(group.environment, group.rewards) for group in chosen.batch], step, self._total_steps)
        metrics |= {"epoch": self._rollouts.epoch_at(step), "temperature": temperature}
        metrics = batch_metrics(by_environment) | metrics | chosen.metrics
        return Batch(self._updates(graded, step, temperature), chosen.counts, metrics)

    def progress(self, row: JsonObject) -> str:
        return super().progress(row) if (reward := row["reward/all/mean"]) is None else f"reward {reward:.3f}"

    def stop_reason(self) -> str | None:
        paid_ahead = self._resumed_after + self._actor.begun_in_budget > self._done  # One request is one step's.
        return self._stopping.reason(self._done, paid_ahead)

    def missed_evaluation(self, step: int) -> bool:
        at_limit = self._resources.is_stop_reason(self._stopping.final_reason(self._done))
        return at_limit and self._stopping.cut_short and self.evaluates_at(step)

    def evaluates_at(self, step: int) -> bool:
        return self._evaluator.is_due(step, self._last_step(step))

    def after_step(self, step: int) -> Metrics:
        self._actor.update_weights(step)
        self._done, epoch = step, self._rollouts.epoch_at(max(1, step))
        metrics = self._evaluator.evaluate(self._actor, step, self._last_step(step), epoch)
        return metrics | self._resources.metrics() if step or metrics else metrics

    def uncapped_factors(self, step_seconds: float) -> tuple[Guess, Guess]:
        step, reply = uncapped_factors(self._settings, self._timed, step_seconds, self._taught)
        # It is not known how much of an evaluation goes on its prompts, nor how much a wider batch shares.
        wider = self._evaluator.uncapped_factor()
        return step, Guess(min(1, reply.least), math.sqrt(reply.likely) * wider, max(1, reply.most) * wider)

    def state_dict(self) -> State:
        state = self._rollouts.state_dict() | self._stopping.state_dict() | self._alerts.state_dict()
        return state | self._evaluator.best.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._rollouts.load_state_dict(state)
        self._stopping.load_state_dict(state)
        self._alerts.load_state_dict(state)
        self._evaluator.best.load_state_dict(state)

    def finish(self) -> JsonObject:
        settings, device = self._settings, self._policy.device
        best = self._evaluator.best
        kept = best.keep_chosen_weights(self._done) | {"best_validation_reward": best.score}
        if reason := self._stopping.final_reason(self._done):
            print(f"Stopped early. {reason}", flush=True)
        self._resources.amend_metrics()  # Sampling may have run ahead of the last row.
        epochs = settings.epochs if self.steps == self._total_steps else None
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
        write_report(settings, self._resources, epochs or self._total_steps / self._steps_in_an_epoch, gpu, reason)
        said = self._alerts.result(self._policy.source.miniature)
        paid_again = self._resources.has_set_aside and started_afresh(settings.output_dir)
        for note in (shortfalls := self._objective.notes() + shortfall_notes(settings, is_explained=bool(said))):
            print(f"Note: {note}", flush=True)
        if highlights := [_PAID_AGAIN] * paid_again + self._notes + shortfalls:
            said["highlights"] = highlights
        return self._resources.result() | {"stopped_early": reason is not None, "stop_reason": reason} | kept | said

    def _updates(self, graded: list[list[Graded]], step: int, temperature: float) -> list[list[Term]]:
        """A group stays in one minibatch, where its prompt is computed once."""
        settings, updates = self._settings, []
        groups = [samples for members in graded if (samples := [each.sample for each in members if each.sample])]
        parts = max(1, min(settings.minibatches, len(groups)))
        for number in range(settings.batch_passes):
            if parts > 1:
                random.Random(f"{settings.seed}/{step}/pass {number}").shuffle(groups)
            for part in range(parts):
                samples = [sample for group in groups[part::parts] for sample in group]
                updates.append([self._objective.term(samples, temperature)])
        if self._imitation:
            for number, terms in enumerate(updates, (step - 1) * settings.updates_in_a_step + 1):
                terms.append(self._imitation.term(number))
        return updates

    def _last_step(self, step: int) -> int:
        """The step after which the final evaluation is due, as far as is known at `step`."""
        return step if self._stopping.has_plateaued else self._total_steps
