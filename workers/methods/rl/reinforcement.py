"""RL: plays each step's episodes, and has the objective, GRPO or rejection fine-tuning, make samples of them."""

import dataclasses
import hashlib
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from workers.envs.plugin import Resources
from workers.methods.rl.actor import Assignment, Groups, acting
from workers.methods.rl.environments import Environment, Mixture
from workers.methods.rl.episode_metrics import batch_metrics, episode_counts, mean_reward
from workers.methods.rl.objective import Graded, Objective
from workers.methods.rl.plateau import Plateau
from workers.methods.rl.problem_stream import Draw, Position, ProblemStream
from workers.methods.rl.report import write_report
from workers.methods.rl.reviews import Exam, Reviews
from workers.methods.rl.selection import Group, select
from workers.methods.rl.settings import RlSettings
from workers.methods.rl.transcripts import write_transcripts
from workers.models.adapters import set_weights
from workers.models.policy import Policy
from workers.sampling.choice import open_sampler, sampler_used
from workers.sampling.rollout import Limits
from workers.sampling.settings import Placement
from workers.stage.errors import StageError
from workers.training.method import Batch, Method
from workers.training.order import digest
from workers.training.ranks import Ranks

# A reward that has scored nothing in this many steps is broken, not unlucky.
_PATIENCE = 3


@dataclass(frozen=True)
class _Round:
    """The sampling for one step."""

    draws: list[Draw]
    skipped: int
    position: Position
    """Of the stream, after these draws."""
    wait: Callable[[], Groups]
    """Gives this rank's share of the groups."""


class Reinforcement(Method):
    name = "rl"

    def __init__(
        self,
        settings: RlSettings,
        policy: Policy,
        training: Sequence[Environment],
        exams: Sequence[Exam],
        ranks: Ranks,
        resources: Resources,
    ) -> None:
        self._settings, self._policy, self._exams, self._ranks = settings, policy, exams, ranks
        self._resources, self._plateau = resources, Plateau()
        self._stop_reason: str | None = None
        self._cut_short = False
        self._limits = Limits(settings.reply_tokens, policy.max_length)
        usable = [self._with_room(environment) for environment in training]
        self._problems = {environment.name: environment.problems for environment in usable}
        self._env = Mixture(usable)
        sizes = {name: len(problems) for name, problems in self._problems.items()}
        weights = {name: options.weight for name, options in settings.environments.items()}
        self._stream = ProblemStream(sizes, weights, settings.buffer, settings.seed)
        self._position = dict(self._stream.position)
        self._rounds: dict[int, _Round] = {}
        self._spare: list[Group] = []
        self._objective = Objective(settings, policy, ranks)
        self._reviews = Reviews(exams, settings, policy, ranks)

        first = settings.processes + ranks.index * (each := settings.vllm_gpus // settings.processes)
        self._placement = Placement(tuple(range(first, first + each)), min(1.0, settings.gpus or 1.0))
        teacher = self._objective.teacher
        self._rows = sum(sizes.values())
        self._steps_in_an_epoch = self._rows / settings.groups_in_a_round
        self.steps = settings.max_steps
        if settings.epochs:
            self.steps = max(1, math.ceil(round(settings.epochs * self._steps_in_an_epoch, 6)))
        self.data_digest = digest([problem for environment in training for problem in environment.problems])
        if teacher:
            identity = f"{self.data_digest} {teacher.source.id} {teacher.source.revision}"
            self.data_digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self.figures = {
            "method": settings.method,
            "rows": self._rows,
            "rows_too_long": sum(len(environment.problems) for environment in training) - self._rows,
            "sampler": sampler_used(settings, policy, self._placement),
            "trained_splits": sorted({options.split for options in settings.environments.values()}),
            "teacher": teacher.source.id if teacher else None,
        }

    @contextmanager
    def running(self, done: int, total_steps: int) -> Iterator[None]:
        settings = self._settings
        self._total_steps, self._done = total_steps, done
        if self._ranks.leads and (done or not self.evaluates_at(0)):
            self._resources.amend_metrics()  # The rows after the checkpoint are gone, but their dollars are too.
        opening = open_sampler(
            self._policy,
            settings,
            settings.output_dir,
            settings.sample_batch_size,
            placement=self._placement,
            beside_training=settings.max_async_level > 0,
        )
        inflight = settings.max_inflight_rollouts and settings.max_inflight_rollouts // self._ranks.count
        with acting(opening, self._policy, done, inflight, self._resources) as self._actor:
            self.figures["sampler"] = sampler_used(settings, self._policy, self._placement)
            try:
                yield
            finally:
                self._resources.close()  # Episodes may still be in play, and nothing will be learned from them.
        self._resources.drain()
        self._ranks.wait()

    def batch(self, step: int, totals: Mapping[str, float]) -> Batch:
        settings, started = self._settings, time.monotonic()
        fresh, skipped = self._sampled_for(step)
        waited = time.monotonic() - started
        if len(fresh) > settings.groups_in_a_batch:
            # Environments are drawn in a fixed order, so cutting the same end each time could starve one.
            random.Random(f"{settings.seed}/{step}").shuffle(fresh)
        # Step n trains version n - 1, so the next may use version n less the lag that is allowed.
        chosen = select([*self._spare, *fresh], settings.groups_in_a_batch, step - settings.max_async_level)
        self._spare = chosen.spare
        temperature = settings.temperature_at(step, self._total_steps)
        graded, metrics = self._objective.grade(chosen.batch, temperature)
        by_environment: dict[str, list[list[Graded]]] = {name: [] for name in self._problems}
        for group, members in zip(chosen.batch, graded, strict=True):
            by_environment[group.environment].append(members)
        if self._ranks.leads and settings.transcript_steps and (step == 1 or step % settings.transcript_steps == 0):
            write_transcripts(settings.output_dir, step, by_environment)

        counts = episode_counts([group.episodes for group in chosen.batch])
        counts |= {"stale": len(chosen.stale) * settings.rollouts_per_example, "skipped_problems": skipped}
        self._check_scoring(chosen.batch, step, totals)
        metrics = batch_metrics(by_environment) | metrics
        reward = mean_reward([group.episodes for group in fresh])
        metrics |= {
            "epoch": self._epoch_at(step),
            "temperature": temperature,
            "pre_filters/all/dropped_rate": len(chosen.flat) / len(fresh),
            "pre_filters/all/reward": reward,
            "async_level": step - 1 - min(group.policy_version for group in chosen.batch),
            "time/wait_for_rollouts": waited,
        }
        samples = [each.sample for members in graded for each in members if each.sample]
        # The episodes that ended before the money did are no fair sample.
        self._plateau = self._plateau.after(step, None if self._cut_short else reward, settings)
        return Batch(samples, self._objective.loss, counts, metrics, self._objective.loss_temperature(temperature))

    def stop_reason(self) -> str | None:
        self._stop_reason = self._plateau.stop_reason(self._settings) or self._exhaustion()
        return self._stop_reason

    def evaluates_at(self, step: int) -> bool:
        return any(exam.is_due(step, self._last_step(step)) for exam in self._exams)

    def review(self, step: int) -> dict[str, float | None]:
        self._actor.publish(step)
        self._done = step
        metrics = self._reviews.hold(self._actor, step, self._last_step(step), self._epoch_at(max(1, step)))
        return metrics | self._resources.metrics() if step or metrics else metrics

    def state(self) -> dict[str, Any]:
        """Episodes that were sampled ahead are not in it. A resumed run plays their problems again."""
        stream = {"position": self._position, "resting": dict(self._stream.resting)}
        stopping = {"plateau": dataclasses.asdict(self._plateau), "cut_short": self._cut_short}
        return stream | stopping | {"best": self._reviews.best}

    def restore(self, state: dict[str, Any]) -> None:
        self._position, self._stream.position = state["position"], dict(state["position"])
        self._stream.resting, self._reviews.best = dict(state["resting"]), state["best"]
        self._plateau, self._cut_short = Plateau(**state.get("plateau", {})), state.get("cut_short", False)

    def conclude(self) -> dict[str, Any]:
        best, keeps_best = self._reviews.best, self._settings.keep == "best"
        if best and keeps_best:
            set_weights(self._policy, best["weights"])
            print(f"Keeping the adapter of step {best['step']}, the best by validation", flush=True)
        elif keeps_best:
            print("No validation could be scored: keeping the adapter of the last step", flush=True)
        settings, device = self._settings, self._policy.device
        # The limit may have cut the last step short, and then nobody asked for a reason.
        reason = self._stop_reason or (self._resources.stop_reason(self._done) if self._cut_short else None)
        if reason:
            print(f"Stopped early. {reason}", flush=True)
        self._resources.amend_metrics()  # Sampling may have run ahead of the last row.
        epochs = settings.epochs if self.steps == self._total_steps else None
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
        write_report(settings, self._resources, epochs or self._total_steps / self._steps_in_an_epoch, gpu, reason)
        return self._resources.result() | {
            "stopped_early": reason is not None,
            "stop_reason": reason,
            "kept_step": best["step"] if best and keeps_best else self._done,
            "best_step": best and best["step"],
            "best_validation_reward": best and best["reward"],
        }

    def _exhaustion(self) -> str | None:
        exhausted = any(self._ranks.gather([self._resources.exhausted()]))
        return self._resources.stop_reason(self._done) if exhausted else None

    def _last_step(self, step: int) -> int:
        """As far as is known at `step`. Evaluations are due after it."""
        return step if self._plateau.stop_reason(self._settings) else self._total_steps

    def _epoch_at(self, step: int) -> int:
        """That of the step's first problem."""
        return (step - 1) * self._settings.groups_in_a_round // self._rows + 1

    def _sampled_for(self, step: int) -> tuple[list[Group], int]:
        """This step's new groups, and how many problems the buffer skipped. It also sets later steps' going."""
        for ahead in range(step, min(step + self._settings.max_async_level, self._total_steps) + 1):
            if ahead not in self._rounds:
                self._rounds[ahead] = self._begin_round(ahead)
        current = self._rounds.pop(step)
        groups = []
        for draw, episodes in zip(current.draws, self._ranks.gather(current.wait()), strict=True):
            groups.append(Group(draw.environment, episodes))
            self._stream.observe(draw, groups[-1].rewards)
        self._position = current.position
        return groups, current.skipped

    def _begin_round(self, step: int) -> _Round:
        settings, share = self._settings, self._ranks.share
        draws, skipped = self._stream.draw(settings.groups_in_a_round)
        work = Assignment(
            share([self._problems[draw.environment][draw.index] for draw in draws]),
            share([f"{settings.seed}/{step}/{place}" for place in range(len(draws))]),
            self._env,
            self._policy.renderer,
            self._limits,
            settings.rollouts_per_example,
            settings.temperature_at(step, self._total_steps),
            distinct=settings.method == "rft" and settings.rft_force_diverse_rollouts,
            epoch=self._epoch_at(step),
        )
        if settings.max_async_level:
            return _Round(draws, skipped, dict(self._stream.position), self._actor.submit(work).result)
        return _Round(draws, skipped, dict(self._stream.position), lambda: self._actor.play(work))

    def _with_room(self, environment: Environment) -> Environment:
        limits, problems = self._limits, environment.problems
        room = limits.max_length - limits.max_tokens
        usable = [p for p in problems if len(self._policy.renderer.prompt(environment.env.start(p))) <= room]
        too_long = len(problems) - len(usable)
        why = f"no room for a reply of {limits.max_tokens} tokens within {limits.max_length}"
        if not usable:
            raise StageError(
                f"all {too_long} prompts of {environment.name} leave {why}. Raise rl.max_length or lower rl.max_tokens."
            )
        if too_long:
            print(f"Leaving out {too_long} of {len(problems)} prompts of {environment.name}: {why}", flush=True)
        return dataclasses.replace(environment, problems=usable)

    def _check_scoring(self, groups: Sequence[Group], step: int, totals: Mapping[str, float]) -> None:
        errors = [e.reward.error for group in groups for e in group.episodes if e.reward.value is None]
        never_scored = not any(g.rewards for g in groups) and totals.get("samples", 0) == totals.get("unscored", 0)
        self._cut_short |= any(map(self._resources.aborted, errors))
        if never_scored and not self._cut_short and step >= min(_PATIENCE, self._total_steps):
            raise StageError(f"no episode could be scored in {step} steps. Mend the reward: {errors[0]}")
        if errors and self._ranks.leads:
            print(f"Leaving out {len(errors)} episodes that could not be scored: {errors[0]}", flush=True)
