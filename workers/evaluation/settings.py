"""The settings that the stages which measure a model share."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from workers.envs.registry import ResourceSettings
from workers.envs.settings import EnvSettings
from workers.models.artifact import METHODS
from workers.models.settings import ModelStageSettings, SamplingSettings
from workers.sampling.settings import EngineSettings
from workers.stage.settings import ADDED, UNKEYED, InConfig, Options

CONDITIONS = ("env", "max_tokens", "token_cap", "max_length", "chat_template_kwargs")
"""The settings on which two evaluations must agree to be compared fairly."""
Perturbation = Literal["typos", "case", "spacing", "distraction"]


class GenerationSettings(SamplingSettings, ModelStageSettings):
    env: EnvSettings = EnvSettings()
    """The task's environment, as JSON. With no reward, an evaluation measures the loss on the demonstrations."""
    problem_cap: PositiveInt | None = None
    """The budget's limit on the problems of each split."""


class ScoringSettings(ResourceSettings, EngineSettings, GenerationSettings):
    seed: int = 0
    """Seeds the stage's random draws."""
    gpus: Annotated[NonNegativeFloat, UNKEYED] = 0
    """The stage's GPUs. Given a fraction of one, vLLM takes no more than its part."""

    @model_validator(mode="after")
    def _can_count_its_costs(self) -> Self:
        self.require_prices(self.env.unpriced_judges)
        return self


class EvaluationSettings(ScoringSettings):
    samples: NonNegativeInt = 4
    """The k of avg@k and pass@k: sampled replies to a problem, beside the greedy one. 0 samples nothing."""
    sampled_problems: Annotated[PositiveInt | None, InConfig(256)] = None
    """Sample on only the first so many problems of each split. Unset, on all. Greedy replies always cover all."""
    temperature: PositiveFloat = 1.0
    """The temperature of the sampled replies."""
    max_unscored: Annotated[float, Field(ge=0, le=1), ADDED] = 0.1
    """With an agent or a judge, fail if a larger share of a trained model's validation episodes gets no reward."""
    preferences: Annotated[bool, ADDED] = False
    """Also measure preference_accuracy, on the held-out pairs or labels."""


class RejectionSamplingSettings(ScoringSettings):
    env: EnvSettings
    """How replies are scored, as JSON."""
    problems: PositiveInt | None = None
    """How many problems to try. Unset, all of SFT's."""
    samples: PositiveInt = 4
    """Replies to each problem."""
    temperature: PositiveFloat = 0.7
    """The temperature of the replies."""
    rows_per_problem: PositiveInt | None = None
    """Keep only so many of a problem's right replies, the best paid. Unset, all that differ."""
    min_reward: float | None = None
    """What a kept reply must earn. Unset, 1 for a reply that nothing judged, and over 0 for one that is right."""
    dry_run: bool = False
    """If no reply is right, give SFT other rows and say so, where the default is to fail."""

    @field_validator("env")
    @classmethod
    def _can_judge(cls, env: EnvSettings) -> EnvSettings:
        if env.reward is None:
            raise ValueError(
                "sft.demonstrations=own needs a reward to tell right replies, and the task has none. "
                "Set task.reward, or sft.demonstrations=given"
            )
        if plugin := env.plugin:
            raise ValueError(
                f"sft.demonstrations=own cannot serve the {plugin.name}, whose actions the starting model has yet to "
                "learn. Set sft.demonstrations=given"
            )
        return env


class ComparisonSettings(Options):
    """Of the stages that work from saved predictions alone."""

    base: Path | None = None
    """The folder of the baselines stage."""
    sft: Path | None = None
    """The folder of the SFT model's evaluation."""
    dpo: Path | None = None
    """The folder of the evaluation after DPO or KTO, with --preferences. Policies are then compared by those."""
    rl: Path | None = None
    """The folder of the RL model's evaluation."""
    sft_is_init: Annotated[bool, ADDED] = False
    """No SFT was trained: what --sft measured is RL's or DPO's init."""
    output_dir: Path

    @model_validator(mode="after")
    def _has_a_trained_policy(self) -> Self:
        if not self.policies().keys() & METHODS:
            raise ValueError("name the evaluation of a trained policy, with --sft, --dpo or --rl")
        return self

    def policies(self) -> dict[str, Path]:
        """In the order of training, so the last is the final one."""
        return {name: folder for name in ("base", *METHODS) if (folder := getattr(self, name))}
