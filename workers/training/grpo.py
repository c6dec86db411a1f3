"""GRPO: a policy loss on how each episode did against the others on its problem."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workers.command import StageError
from workers.data.problem import Problem
from workers.envs.env import Env
from workers.models.renderer import Renderer
from workers.sampling.rollout import Limits, rollout
from workers.sampling.sampler import Sampler
from workers.training.advantages import group_advantages
from workers.training.episode_metrics import episode_counts, episode_metrics
from workers.training.fit import Batch
from workers.training.losses import clipped_policy_loss
from workers.training.order import batch_at, digest
from workers.training.ranks import Ranks

# A reward that has scored nothing in this many steps is broken, not unlucky.
_PATIENCE = 3


@dataclass
class Grpo:
    problems: Sequence[Problem]
    env: Env
    sampler: Sampler
    renderer: Renderer
    limits: Limits
    ranks: Ranks
    steps: int
    problems_per_step: int
    group_size: int
    temperature: float
    seed: int

    def __post_init__(self) -> None:
        if not self.problems:
            raise StageError("the corpus has no RL problems. Give it more data, or set training_mode=sft-baseline.")
        self.data_digest = digest(self.problems)
        room = self.limits.max_length - self.limits.max_tokens
        self._usable = [p for p in self.problems if len(self.renderer.prompt(self.env.start(p))) <= room]
        too_long = len(self.problems) - len(self._usable)
        why = f"no room for a reply of {self.limits.max_tokens} tokens within {self.limits.max_length}"
        if not self._usable:
            raise StageError(f"all {too_long} prompts leave {why}. Raise rl.max_length or lower rl.max_tokens.")
        if too_long:
            print(f"Leaving out {too_long} of {len(self.problems)} prompts: {why}", flush=True)
        self.figures: dict[str, Any] = {"rows": len(self._usable), "rows_too_long": too_long}

    def batch(self, step: int, totals: Mapping[str, float]) -> Batch:
        problems = batch_at(self._usable, self.problems_per_step, self.seed, step)
        seeds = [f"{self.seed}/{step}/{place}" for place in range(len(problems))]
        own = rollout(
            self.ranks.share(problems),
            self.env,
            self.sampler,
            self.renderer,
            self.limits,
            seeds=self.ranks.share(seeds),
            group_size=self.group_size,
            temperature=self.temperature,
        )
        groups = self.ranks.gather(own)

        samples = []
        for group in groups:
            scored = [(episode, episode.reward.value) for episode in group if episode.reward.value is not None]
            advantages = group_advantages([value for _, value in scored])
            samples += [episode.as_sample(gain) for (episode, _), gain in zip(scored, advantages, strict=True)]
        if errors := [episode.reward.error for group in groups for episode in group if episode.reward.value is None]:
            never_scored = not samples and totals.get("samples", 0) == totals.get("unscored", 0)
            if never_scored and step >= min(_PATIENCE, self.steps):
                raise StageError(f"no episode could be scored in {step} steps. Mend the reward: {errors[0]}")
            if self.ranks.leads:
                print(f"Leaving out {len(errors)} episodes that could not be scored: {errors[0]}", flush=True)
        metrics = episode_metrics(groups, samples)
        return Batch(samples, clipped_policy_loss, episode_counts(groups), metrics, self.temperature)
