"""Reinforcement learning with GRPO, from the SFT adapter."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from workers.command import main
from workers.envs.settings import EnvSettings
from workers.models.settings import SamplingSettings
from workers.models.source import read_problems
from workers.training.launch import data_parallel
from workers.training.settings import TrainingSettings


class Settings(SamplingSettings, TrainingSettings):
    adapter: Path
    """The folder of the sft stage, or of a PEFT adapter."""
    env: EnvSettings
    """How replies are scored, as JSON."""
    learning_rate: PositiveFloat = 2e-5
    """The peak learning rate of AdamW."""
    max_steps: PositiveInt = 100
    batch_size: PositiveInt = 64
    """Episodes in one update, over all GPUs."""
    rollouts_per_example: Annotated[int, Field(ge=2)] = 8
    """Episodes of one problem, which are compared with each other."""
    temperature: PositiveFloat = 1.0

    @field_validator("env")
    @classmethod
    def _has_a_reward(cls, env: EnvSettings) -> EnvSettings:
        if env.reward is None:
            raise ValueError(
                "RL needs a reward, and the task has none. For data with no answers, "
                "set training_mode=sft-baseline; otherwise set task.reward"
            )
        return env

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.batch_size % self.rollouts_per_example:
            raise ValueError(
                f"rl.batch_size ({self.batch_size}) counts episodes, so it must be a multiple of "
                f"rl.rollouts_per_example ({self.rollouts_per_example})"
            )
        if self.reply_tokens >= self.max_length:
            raise ValueError(
                f"rl.max_tokens ({self.max_tokens}) leaves no room for a prompt in rl.max_length ({self.max_length})"
            )
        return self


def run(settings: Settings) -> None:
    from workers.envs.load import load_env

    problems = read_problems(settings.corpus, "rl")
    env = load_env(settings.env)

    from workers.models.policy import load_policy
    from workers.sampling.rollout import Limits
    from workers.sampling.transformers_sampler import TransformersSampler
    from workers.training.fit import fit
    from workers.training.grpo import Grpo
    from workers.training.learner import Learner
    from workers.training.ranks import joined_ranks

    policy = load_policy(settings)
    policy.load_adapter(settings.adapter, trainable=True)
    with joined_ranks(policy.device) as ranks:
        method = Grpo(
            problems,
            env,
            TransformersSampler(policy, settings.sample_batch_size),
            policy.renderer,
            Limits(settings.reply_tokens, policy.max_length),
            ranks,
            steps=settings.max_steps,
            problems_per_step=settings.batch_size // settings.rollouts_per_example,
            group_size=settings.rollouts_per_example,
            temperature=settings.temperature,
            seed=settings.seed,
        )
        fit(Learner(policy, ranks, settings.weight_decay, settings.max_grad_norm), method, settings)


if __name__ == "__main__":
    main(Settings, data_parallel(run, "workers.rl"), __doc__)
