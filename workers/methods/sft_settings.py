"""The settings of `sft`."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from workers.stage.settings import ADDED, Options
from workers.training.recipe import Growth
from workers.training.settings import Schedule, TrainingSettings


class SftValidation(Options):
    interval: PositiveInt | None = None
    """Steps between measurements of the held-out loss, val/loss. Unset, there is no validation."""
    num_examples: PositiveInt = 64
    """The first so many rows of the validation split are used."""


class SftSettings(TrainingSettings):
    stage: ClassVar[str] = "sft"

    learning_rate: PositiveFloat = 2e-4
    """The peak learning rate of AdamW."""
    schedule: Schedule = "linear"
    """How the learning rate falls after the warm-up. wsd is constant, and then falls linearly over decay_ratio."""
    epochs: NonNegativeFloat = 1
    """Passes over the data, whole or not. With 0 the adapter changes nothing, and RL starts from the base model."""
    max_steps: Annotated[PositiveInt | None, ADDED] = None
    """How many updates to make. It takes the place of epochs."""
    batch_size: PositiveInt = 16
    """Rows in one update, over all GPUs."""
    lora_rank: PositiveInt = 16
    """The rank of the LoRA adapter, which RL goes on training."""
    lora_alpha: PositiveInt = 32
    """The adapter's output is scaled by lora_alpha / lora_rank."""

    validation: Annotated[SftValidation, ADDED] = SftValidation()
    """Validation during training, as JSON."""
    held_out: Path | None = None
    """The folder that has validation.jsonl. Unset, the corpus."""
    keep: Annotated[Literal["last", "best"], ADDED] = "last"
    """Which step's adapter is the result: the last, or the best by validation."""
    plateau_patience: Annotated[PositiveInt | None, ADDED] = None
    """Stop after this many validations without a fall in val/loss. Unset, never."""
    plateau_min_delta: Annotated[NonNegativeFloat, ADDED] = 0.0
    """val/loss must fall by more than this to count as falling."""

    @property
    def growth(self) -> Growth:
        return Growth(("max_steps", "epochs"), self._schedule_obstacle())

    @model_validator(mode="after")
    def _settings_take_effect(self) -> Self:
        if self.max_steps and not self.epochs:
            raise ValueError("sft.epochs=0 skips SFT, and sft.max_steps asks for it. Change one of them")
        if self.max_steps and self.epochs != 1:
            raise ValueError(
                f"sft.max_steps and sft.epochs={self.epochs:g} both give the length. "
                "Unset sft.max_steps, or leave sft.epochs at its default of 1"
            )
        if self.keep == "best" and not self.validation.interval:
            raise ValueError("sft.keep=best chooses by validation. Set sft.validation.interval")
        if self.plateau_patience and not self.validation.interval:
            raise ValueError("sft.plateau_patience watches val/loss. Set sft.validation.interval")
        if self.plateau_min_delta and not self.plateau_patience:
            raise ValueError("sft.plateau_min_delta has no effect alone. Set sft.plateau_patience")
        return self
