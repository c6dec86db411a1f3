"""The settings of `rl` that choose its algorithm."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from workers.methods.rl.functions import OFFERED, Kind, check_name
from workers.stage.settings import ADDED, Options


class AlgorithmSettings(Options):
    loss: Annotated[str, ADDED] = "dapo"
    """The policy loss: dapo, grpo, dr_grpo, gspo, cispo, or your own as file.py:name."""
    loss_args: Annotated[dict[str, Any], ADDED] = Field(default_factory=dict)
    """Further arguments of your own loss, as JSON."""
    advantage: Annotated[str, ADDED] = "group_mean"
    """How rewards become advantages: group_mean, leave_one_out, or your own as file.py:name."""
    advantage_args: Annotated[dict[str, Any], ADDED] = Field(default_factory=dict)
    """Further arguments of your own advantage, as JSON."""
    filter: Annotated[str, ADDED] = "none"
    """Which groups are trained on: none (all are), rewards_differ, not_all_right, or your own as file.py:name."""
    filter_args: Annotated[dict[str, Any], ADDED] = Field(default_factory=dict)
    """Further arguments of your own filter, as JSON."""
    max_sampling_rounds: Annotated[PositiveInt, ADDED] = 8
    """The most times that a step samples, to fill its batch with groups that pass the filter."""
    importance_cap: Annotated[Annotated[float, Field(ge=1)] | None, ADDED] = None
    """Weigh each token by the trainer's probability over the sampler's, up to this cap. Unset, no such weight."""
    batch_passes: Annotated[PositiveInt, ADDED] = 1
    """How many times a step trains on its batch."""
    minibatches: Annotated[PositiveInt, ADDED] = 1
    """The updates in one pass over the batch, each on some of its groups."""
    imitation_weight: Annotated[NonNegativeFloat, ADDED] = 0.0
    """The weight of a cross-entropy loss on SFT's demonstrations, which is added to each update."""
    imitation_batch_size: Annotated[PositiveInt | None, ADDED] = None
    """Rows of demonstrations in one update. Unset, as many as it has problems."""
    demonstrations: Path | None = None
    """The folder whose sft.jsonl is imitated. Unset, the corpus."""
    teacher_context: Annotated[str | None, ADDED] = None
    """A template of what the teacher reads and the policy does not. Without `teacher`, the policy teaches itself."""
    self_teacher: Annotated[Literal["current", "initial"], ADDED] = "current"
    """The weights with which the policy teaches itself: those of each step, or those that RL starts from."""

    @property
    def updates_in_a_step(self) -> int:
        return self.batch_passes * self.minibatches

    @field_validator("loss", "advantage", "filter")
    @classmethod
    def _names_a_function(cls, name: str, info: ValidationInfo) -> str:
        check_name(cast(Kind, info.field_name), name)
        return name

    @field_validator("teacher_context")
    @classmethod
    def _says_something(cls, template: str | None) -> str | None:
        if template is not None and not template.strip():
            raise ValueError("it is empty. Write a template such as 'The answer is {answer}.', or set it to null")
        return template

    @model_validator(mode="after")
    def _args_repeat_no_setting(self) -> Self:
        for kind, offered in OFFERED.items():
            if name := next((name for name in offered if name in getattr(self, f"{kind}_args")), None):
                raise ValueError(f"rl.{kind}_args has {name}, which a {kind} gets from the setting. Set rl.{name}")
        return self
