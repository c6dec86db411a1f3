"""The settings that every training stage has."""

import importlib.util
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from workers.models.settings import ModelStageSettings
from workers.stage.settings import ADDED, UNKEYED
from workers.training.recipe import Growth

Schedule = Literal["constant", "linear", "cosine", "wsd"]


class TrainingSettings(ModelStageSettings):
    stage: ClassVar[str] = "STAGE"
    """Its section of the config, for messages that say what to type."""

    learning_rate: PositiveFloat
    """The peak learning rate of AdamW."""
    schedule: Schedule = "constant"
    """How the learning rate falls after the warm-up. wsd is constant, and then falls linearly over decay_ratio."""
    decay_ratio: Annotated[float, Field(gt=0, le=1), ADDED] = 0.2
    """The share of the steps, at the end, over which wsd decays."""
    min_learning_rate: Annotated[NonNegativeFloat, ADDED] = 0.0
    """The learning rate towards which a schedule decays."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the steps over which the learning rate rises."""
    warmup_steps: Annotated[NonNegativeInt, ADDED] = 0
    """The number of steps over which it rises, in place of warmup_ratio."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are clipped to this norm."""
    seed: int = 0
    """Seeds the order of the data, a new adapter's weights and all sampling."""
    step_cap: PositiveInt | None = None
    """The budget's limit on the number of steps."""
    gpus: Annotated[NonNegativeFloat, UNKEYED] = 1
    """Above 1, train data-parallel in this many processes on each node."""
    nodes: Annotated[PositiveInt, UNKEYED] = 1
    """Train on this many nodes. Each runs this command, with NODE_RANK, MASTER_ADDR and MASTER_PORT set."""
    shard: Annotated[bool | None, UNKEYED] = None
    """Spread the weights and the optimizer over the GPUs, with FSDP2. Unset: if training does not fit one card."""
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
    """The run's name in Weights & Biases. Unset: in a sweep, the stage and its trial."""
    mlflow_experiment: Annotated[str | None, UNKEYED] = None
    """Copy the metrics to this MLflow experiment, at MLFLOW_TRACKING_URI or else in mlflow.db."""
    tensorboard: Annotated[bool, UNKEYED] = False
    """Copy the metrics to tensorboard/ in the output folder."""

    @property
    def processes(self) -> int:
        """How many train together, over all the nodes."""
        return self.nodes * self.processes_per_node

    @property
    def processes_per_node(self) -> int:
        return max(1, int(self.gpus))

    @property
    def longest_pass(self) -> int:
        """The most tokens that cannot be split among micro-batches."""
        return self.max_length

    @property
    def keeps_reference(self) -> bool:
        """Whether a frozen copy of the starting weights is held."""
        return False

    @property
    def growth(self) -> Growth:
        return Growth()

    def cannot_grow(self) -> dict[str, str]:
        """The settings of the length whose higher value cannot go on from a lower one's result, each with why."""
        growth, reasons = self.growth, {}
        counted = next((name for name in growth.lengths if getattr(self, name) is not None), None)
        for name in growth.lengths:
            if name != counted:
                unused = "is not set" if getattr(self, name) is None else "has no effect"
                reasons[name] = f"{self.stage}.{name} {unused}: {self.stage}.{counted} gives the length."
            elif growth.obstacle:
                reasons[name] = growth.obstacle
        return reasons

    def _obstacle(self, why: str, remedy: str) -> str:
        return f"{why}. To let it grow, {remedy}; or start from the shorter result with {self.stage}.init."

    def _schedule_obstacle(self) -> str | None:
        stage = self.stage
        if self.schedule in ("linear", "cosine"):
            why = f"{stage}.schedule={self.schedule} makes every step's learning rate depend on the length"
            return self._obstacle(why, f"set {stage}.schedule=wsd or constant")
        if self.warmup_ratio:
            why = f"{stage}.warmup_ratio makes the warm-up a share of the length"
            return self._obstacle(why, f"set {stage}.warmup_steps in its place")
        return None

    @field_validator("gpus")
    @classmethod
    def _whole_above_one(cls, gpus: float) -> float:
        if gpus > 1 and not float(gpus).is_integer():
            raise ValueError(f"more than one GPU must be a whole number of them, not {gpus}")
        return gpus

    @model_validator(mode="after")
    def _has_ranks_to_shard_over(self) -> Self:
        if self.shard and self.processes == 1:
            raise ValueError(
                f"shard needs several GPUs that train. Raise stages.{self.stage}.resources.gpus or .nodes, or unset it"
            )
        return self

    @model_validator(mode="after")
    def _schedule_uses_its_settings(self) -> Self:
        if "decay_ratio" in self.model_fields_set and self.schedule != "wsd":
            raise ValueError(f"decay_ratio has no effect with schedule={self.schedule}. Unset it, or set schedule=wsd")
        if self.min_learning_rate and self.schedule == "constant":
            raise ValueError("min_learning_rate has no effect with schedule=constant. Unset it, or set schedule=wsd")
        if self.min_learning_rate > self.learning_rate:
            raise ValueError(
                f"min_learning_rate ({self.min_learning_rate:g}) is above learning_rate ({self.learning_rate:g}), "
                "which is the peak. Lower it"
            )
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("warmup_steps and warmup_ratio both give the warm-up. Set warmup_ratio=0")
        return self

    @model_validator(mode="after")
    def _trackers_are_there(self) -> Self:
        if (self.wandb_entity or self.wandb_run_name) and not self.wandb_project:
            raise ValueError("wandb_entity and wandb_run_name need a wandb_project. Set it")
        trackers = {"wandb": self.wandb_project, "mlflow": self.mlflow_experiment, "tensorboard": self.tensorboard}
        for package, wanted in trackers.items():
            if wanted and importlib.util.find_spec(package) is None:
                raise ValueError(
                    f"{package} is not installed. In the project's folder, run: pip install '.[{package}]'"
                )
        return self
