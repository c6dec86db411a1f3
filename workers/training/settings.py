"""The settings that every training stage has."""

import importlib.util
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from workers.models.settings import ModelStageSettings

# Where and how a stage runs, as opposed to what it computes. These may change between the attempts of one run.
_CIRCUMSTANCES = {
    *("model", "corpus", "adapter", "output_dir", "device", "gpus", "micro_batch_tokens", "sample_batch_size"),
    *("checkpoint_seconds", "checkpoint_steps", "keep_checkpoints", "teacher", "max_inflight_rollouts"),
    *("sampler", "vllm_url", "vllm_gpus", "vllm_memory", "vllm_args", "transcript_steps", "api"),
    *("wandb_entity", "wandb_project", "wandb_run_name", "tensorboard", "gradient_checkpointing", "gpu_dtype"),
}


class TrainingSettings(ModelStageSettings):
    learning_rate: PositiveFloat
    """The peak learning rate of AdamW."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the steps over which the learning rate rises."""
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    seed: int = 0
    step_cap: PositiveInt | None = None
    """The budget's limit on the number of steps."""
    gpus: NonNegativeFloat = 1
    """Above 1, train data-parallel in this many processes."""
    gradient_checkpointing: bool | None = None
    """Compute each layer twice, to save memory. Unset: where a GPU needs it, and on a CPU above 1B parameters."""
    checkpoint_seconds: PositiveFloat = 300
    """Save a checkpoint once this long has passed since the last."""
    checkpoint_steps: PositiveInt | None = None
    """Also save one after every this many steps."""
    keep_checkpoints: PositiveInt = 2
    wandb_project: str | None = None
    """Copy the metrics to this Weights & Biases project."""
    wandb_entity: str | None = None
    wandb_run_name: str | None = None
    tensorboard: bool = False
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

    def recipe(self) -> dict[str, Any]:
        """The settings that decide the result."""
        return self.model_dump(mode="json", exclude=_CIRCUMSTANCES)
