"""The settings that every training stage has."""

import importlib.util
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from workers.models.settings import ModelStageSettings
from workers.stage.settings import UNKEYED


class TrainingSettings(ModelStageSettings):
    learning_rate: PositiveFloat
    """The peak learning rate of AdamW."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the steps over which the learning rate rises."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are clipped to this norm."""
    seed: int = 0
    """Seeds the order of the data, a new adapter's weights and all sampling."""
    step_cap: PositiveInt | None = None
    """The budget's limit on the number of steps."""
    gpus: Annotated[NonNegativeFloat, UNKEYED] = 1
    """Above 1, train data-parallel in this many processes."""
    gradient_checkpointing: Annotated[bool | None, UNKEYED] = None
    """Compute each layer twice, to save memory. Unset: where a GPU needs it, and on a CPU above 1B parameters."""
    checkpoint_seconds: Annotated[PositiveFloat, UNKEYED] = 300
    """Save a checkpoint once this long has passed since the last."""
    checkpoint_steps: Annotated[PositiveInt | None, UNKEYED] = None
    """Also save a checkpoint after every this many steps."""
    keep_checkpoints: Annotated[PositiveInt, UNKEYED] = 2
    """How many of the newest checkpoints are kept while the stage runs."""
    wandb_project: Annotated[str | None, UNKEYED] = None
    """Copy the metrics to this Weights & Biases project."""
    wandb_entity: Annotated[str | None, UNKEYED] = None
    """The Weights & Biases user or team."""
    wandb_run_name: Annotated[str | None, UNKEYED] = None
    """The run's name in Weights & Biases."""
    tensorboard: Annotated[bool, UNKEYED] = False
    """Copy the metrics to tensorboard/ in the output folder."""

    @property
    def processes(self) -> int:
        """How many train together."""
        return max(1, int(self.gpus))

    @field_validator("gpus")
    @classmethod
    def _whole_above_one(cls, gpus: float) -> float:
        if gpus > 1 and not float(gpus).is_integer():
            raise ValueError(f"more than one GPU must be a whole number of them, not {gpus}")
        return gpus

    @model_validator(mode="after")
    def _trackers_are_there(self) -> Self:
        if (self.wandb_entity or self.wandb_run_name) and not self.wandb_project:
            raise ValueError("wandb_entity and wandb_run_name need a wandb_project. Set it")
        for package, wanted in (("wandb", self.wandb_project), ("tensorboard", self.tensorboard)):
            if wanted and importlib.util.find_spec(package) is None:
                raise ValueError(
                    f"{package} is not installed. In the project's folder, run: pip install '.[{package}]'"
                )
        return self
