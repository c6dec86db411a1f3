"""Evaluation and validation during training, and the best weights that validation has seen."""

import time
from collections.abc import Sequence
from dataclasses import replace

from workers.methods.rl.actor import Actor, Groups, RolloutRequest
from workers.methods.rl.environments import VALIDATION, EvalTask
from workers.methods.rl.metrics import evaluation_metrics, mean_reward
from workers.methods.rl.settings import RlSettings
from workers.models.policy import Policy
from workers.sampling.episode import Limits
from workers.training.best_step import BestStep
from workers.training.method import Metrics
from workers.training.ranks import Ranks


class Evaluator:
    def __init__(self, tasks: Sequence[EvalTask], settings: RlSettings, policy: Policy, ranks: Ranks) -> None:
        self._settings, self._policy, self._ranks = settings, policy, ranks
        self._tasks = [(task, self._request(task)) for task in tasks]
        self.best = BestStep(policy, settings.keep)

    def is_due(self, step: int, total_steps: int) -> bool:
        return any(task.is_due(step, total_steps) for task, _ in self._tasks)

    def uncapped_factor(self) -> float:
        """How many times as many episodes it would play without the budget's cap."""
        counts = [len(task.environment.problems[: task.options.num_examples]) for task, _ in self._tasks]
        return sum(counts) / max(1, sum(min(count, self._settings.problem_cap or count) for count in counts))

    def evaluate(self, actor: Actor, step: int, total_steps: int, epoch: int) -> Metrics:
        """The metrics of every task: null for one that is not due. Empty at the start, if none is."""
        metrics: Metrics = {}
        started, evaluated = time.monotonic(), False
        for task, request in self._tasks:
            due = task.is_due(step, total_steps)
            groups = self._ranks.all_gather(actor.generate(replace(request, epoch=epoch))) if due else []
            # The episodes that ended before the budget did are no fair sample.
            due &= not any(actor.resources.aborted(episode.reward.error) for group in groups for episode in group)
            own = evaluation_metrics(groups, request.group_size)
            metrics |= {f"{task.prefix}/{name}": value if due else None for name, value in own.items()}
            if due:
                evaluated = True
                self._record(task, groups, step)
        if not self._tasks or (step == 0 and not evaluated):
            return {}
        return metrics | {"time/eval": time.monotonic() - started if evaluated else 0.0}

    def withdraw(self, step: int, total_steps: int) -> Metrics:
        """Forget the evaluations that were made after `step` only because a shorter run ended there."""
        metrics: Metrics = {} if self.is_due(step, total_steps) else {"time/eval": 0.0}
        for task, request in self._tasks:
            if not task.is_due(step, total_steps):
                metrics |= {f"{task.prefix}/{name}": None for name in evaluation_metrics([], request.group_size)}
                if task.prefix == VALIDATION:
                    self.best.forget_closing()
        return metrics

    def _record(self, task: EvalTask, groups: Groups, step: int) -> None:
        reward = mean_reward(groups)
        if self._ranks.is_main:
            shown = f"nothing was scored: {groups[0][0].reward.error}" if reward is None else f"reward {reward:.3f}"
            print(f"{task.prefix} at step {step}: {shown}", flush=True)
        if task.prefix == VALIDATION and reward is not None:
            self.best.observe(step, reward, scheduled=task.is_scheduled(step))

    def _request(self, task: EvalTask) -> RolloutRequest:
        """The same problems and draws each time, so that a change in a metric is a change in the policy."""
        settings, policy, sampling = self._settings, self._policy, task.options.sampling
        problems = self._ranks.shard(task.environment.problems[: task.options.num_examples][: settings.problem_cap])
        max_tokens = sampling.max_tokens or settings.max_tokens
        return RolloutRequest(
            problems,
            [f"{task.prefix}/{problem.id}" for problem in problems],
            task.environment.env,
            policy.renderer.with_kwargs(sampling.chat_template_kwargs),
            Limits(min(max_tokens, settings.token_cap or max_tokens), policy.max_length),
            task.options.rollouts_per_example,
            sampling.temperature or 0.0,
        )
