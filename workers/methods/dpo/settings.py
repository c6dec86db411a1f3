"""The settings of `dpo`, and those that it shares with `dpo_reference`."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from workers.methods.epoch_settings import EpochSettings
from workers.models.settings import ModelStageSettings


class PreferenceSettings(ModelStageSettings):
    """What decides the rows, and the model that training starts from."""

    adapter: Path | None = None
    """The folder of the stage that trained the starting model, or of a PEFT adapter. Unset, it is --model."""
    loss: Literal["dpo", "kto"] = "dpo"
    """dpo learns from pairs. kto learns from replies that are labelled good or bad, and takes pairs apart."""
    problem_cap: PositiveInt | None = None
    """The budget's limit on the pairs, the good and the bad rows of each split."""


class DpoSettings(EpochSettings, PreferenceSettings):
    stage: ClassVar[str] = "dpo"

    reference: Path
    """The folder of the dpo_reference stage."""
    learning_rate: PositiveFloat = 1e-5
    """The peak learning rate of AdamW."""
    epochs: Annotated[float, Field(gt=0)] = 1
    """Passes over the data, whole or not."""
    batch_size: PositiveInt = 16
    """Pairs in one update, over all GPUs. For KTO, replies."""
    beta: PositiveFloat = 0.1
    """Scales the implicit reward. The higher it is, the nearer the model stays to its start."""
    sft_weight: NonNegativeFloat = 0.0
    """The weight of SFT's loss on the chosen or good replies, which is added to keep them likely."""
    desirable_weight: PositiveFloat = 1.0
    """KTO's weight on the loss of a good reply."""
    undesirable_weight: PositiveFloat = 1.0
    """KTO's weight on the loss of a bad reply."""

    @property
    def longest_pass(self) -> int:
        return self.max_length * (2 if self.loss == "dpo" else 1)  # A pair's replies share one backward pass.

    def unused_notes(self) -> list[str]:
        """Which settings this loss does not read. They are no errors, since `loss` may be an axis."""
        unused = (name for name in ("desirable_weight", "undesirable_weight") if getattr(self, name) != 1)
        return [f"dpo.{name} has no effect with dpo.loss={self.loss}" for name in unused if self.loss != "kto"]
