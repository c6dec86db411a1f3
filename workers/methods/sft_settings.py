"""The settings of `sft`."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from workers.stage.settings import ADDED
from workers.training.settings import TrainingSettings


class SftSettings(TrainingSettings):
    learning_rate: PositiveFloat = 2e-4
    """The peak learning rate of AdamW."""
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    """How the learning rate falls after the warm-up."""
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
