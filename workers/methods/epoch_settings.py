"""The settings of a stage that passes over fixed rows, and validates by its loss on held-out ones."""

from typing import Annotated, Literal, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from workers.stage.settings import ADDED, Options
from workers.training.recipe import Growth
from workers.training.settings import TrainingSettings


class LossValidation(Options):
    interval: PositiveInt | None = None
    """Steps between measurements of the held-out loss, val/loss. Unset, there is no validation."""
    num_examples: PositiveInt = 64
    """The first so many rows of the validation split are used."""


class EpochSettings(TrainingSettings):
    epochs: NonNegativeFloat = 1
    """Passes over the data, whole or not."""
    max_steps: Annotated[PositiveInt | None, ADDED] = None
    """How many updates to make. It takes the place of epochs."""
    batch_size: PositiveInt = 16
    """Rows in one update, over all GPUs."""
    validation: Annotated[LossValidation, ADDED] = LossValidation()
    """Validation during training, as JSON."""
    keep: Annotated[Literal["last", "best"], ADDED] = "last"
    """Which step's weights are the result: the last, or the best by validation."""
    plateau_patience: Annotated[PositiveInt | None, ADDED] = None
    """Stop after this many validations without a fall in val/loss. Unset, never."""
    plateau_min_delta: Annotated[NonNegativeFloat, ADDED] = 0.0
    """val/loss must fall by more than this to count as falling."""

    @property
    def growth(self) -> Growth:
        return Growth(("max_steps", "epochs"), self._schedule_obstacle())

    @model_validator(mode="after")
    def _length_and_validation_take_effect(self) -> Self:
        stage = self.stage
        if self.max_steps and not self.epochs:
            raise ValueError(
                f"{stage}.epochs=0 skips {stage.upper()}, and {stage}.max_steps asks for it. Change one of them"
            )
        if self.max_steps and self.epochs != 1:
            raise ValueError(
                f"{stage}.max_steps and {stage}.epochs={self.epochs:g} both give the length. "
                f"Unset {stage}.max_steps, or leave {stage}.epochs at its default of 1"
            )
        if self.keep == "best" and not self.validation.interval:
            raise ValueError(f"{stage}.keep=best chooses by validation. Set {stage}.validation.interval")
        if self.plateau_patience and not self.validation.interval:
            raise ValueError(f"{stage}.plateau_patience watches val/loss. Set {stage}.validation.interval")
        if self.plateau_min_delta and not self.plateau_patience:
            raise ValueError(f"{stage}.plateau_min_delta has no effect alone. Set {stage}.plateau_patience")
        return self
