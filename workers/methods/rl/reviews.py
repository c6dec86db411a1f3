"""Evaluation and validation during training, and the best weights that validation has seen."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from workers.chat.renderer import Renderer
from workers.envs.plugin import Resources
from workers.methods.rl.actor import Actor, Assignment, Groups
from workers.methods.rl.environments import Environment, load_environment
from workers.methods.rl.episode_metrics import Metrics, evaluation_metrics, mean_reward
from workers.methods.rl.options import EvalEnvironment, Sampling
from workers.methods.rl.settings import RlSettings
from workers.models.adapters import snapshot
from workers.models.policy import Policy
from workers.sampling.rollout import Limits
from workers.training.ranks import Ranks

VALIDATION = "val"


@dataclass(frozen=True)
class Exam:
    prefix: str
    """Of its metrics."""
    environment: Environment
    interval: int
    at_start: bool
    num_examples: int
    group_size: int
    sampling: Sampling

    def is_due(self, step: int, total_steps: int) -> bool:
        return self.at_start if step == 0 else step % self.interval == 0 or step == total_steps


def load_exams(settings: RlSettings, resources: Resources) -> list[Exam]:
    greedy = Sampling(temperature=0, max_tokens=settings.max_tokens, chat_template_kwargs=settings.chat_template_kwargs)
    common, validation = settings.eval, settings.validation
    exams = [
        Exam(
            f"eval/{name}",
            load_environment(name, own, settings, resources),
            own.interval or common.interval,
            common.eval_base_model,
            own.num_examples or common.num_examples,
            own.rollouts_per_example or common.rollouts_per_example,
            own.sampling.over(common.sampling.over(greedy)),
        )
        for name, own in common.environments.items()
    ]
    if validation.interval:
        environment = load_environment("validation", EvalEnvironment(), settings, resources)
        sizes = (validation.num_examples, validation.rollouts_per_example)
        exams.append(Exam(VALIDATION, environment, validation.interval, True, *sizes, validation.sampling.over(greedy)))
    return exams


class Reviews:
    def __init__(self, exams: Sequence[Exam], settings: RlSettings, policy: Policy, ranks: Ranks) -> None:
        self._settings, self._policy, self._ranks = settings, policy, ranks
        self._exams = [(exam, self._assignment(exam)) for exam in exams]
        self.best: dict[str, Any] | None = None
        """The `step` and `reward` of the best validation; its `weights` too, if they are to be kept."""

    def hold(self, actor: Actor, step: int, total_steps: int, epoch: int) -> Metrics:
        """The metrics of every exam: null for one that is not due. Empty at the start, if none is."""
        metrics: Metrics = {}
        started, held = time.monotonic(), False
        for exam, work in self._exams:
            due = exam.is_due(step, total_steps)
            groups = self._ranks.gather(actor.play(replace(work, epoch=epoch))) if due else []
            # The episodes that ended before the budget did are no fair sample.
            due &= not any(actor.resources.aborted(episode.reward.error) for group in groups for episode in group)
            figures = evaluation_metrics(groups, exam.group_size)
            metrics |= {f"{exam.prefix}/{name}": value if due else None for name, value in figures.items()}
            if due:
                held = True
                self._note(exam, groups, step)
        if not self._exams or (step == 0 and not held):
            return {}
        return metrics | {"time/eval": time.monotonic() - started if held else 0.0}

    def _note(self, exam: Exam, groups: Groups, step: int) -> None:
        reward = mean_reward(groups)
        if self._ranks.leads:
            shown = f"nothing was scored: {groups[0][0].reward.error}" if reward is None else f"reward {reward:.3f}"
            print(f"{exam.prefix} at step {step}: {shown}", flush=True)
        if exam.prefix == VALIDATION and reward is not None and (not self.best or reward > self.best["reward"]):
            weights = snapshot(self._policy) if self._settings.keep == "best" else {}
            self.best = {"step": step, "reward": reward, "weights": {name: w.cpu() for name, w in weights.items()}}

    def _assignment(self, exam: Exam) -> Assignment:
        """The same problems and draws each time, so that a change in a figure is a change in the policy."""
        settings, policy, sampling = self._settings, self._policy, exam.sampling
        problems = self._ranks.share(exam.environment.problems[: exam.num_examples][: settings.problem_cap])
        max_tokens = sampling.max_tokens or settings.max_tokens
        return Assignment(
            problems,
            [f"{exam.prefix}/{problem.id}" for problem in problems],
            exam.environment.env,
            Renderer(policy.renderer.tokenizer, sampling.chat_template_kwargs, policy.renderer.stop_ids),
            Limits(min(max_tokens, settings.token_cap or max_tokens), policy.max_length),
            exam.group_size,
            sampling.temperature or 0.0,
        )
