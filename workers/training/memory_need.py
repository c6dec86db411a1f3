"""The least GPU memory that a stage trains in, and so whether it is sharded. `plan` asks too: it imports no torch."""

from typing import TYPE_CHECKING

from workers.models.memory import CONTEXT_BYTES, USABLE_SHARE, Footprint

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.training.settings import TrainingSettings


def held_bytes(footprint: Footprint, settings: "TrainingSettings") -> int:
    """Between passes: the weights, the optimizer, and the starting weights where a loss needs them."""
    reference = footprint.trained_copy if settings.keeps_reference else 0
    return footprint.weights + footprint.optimizer + reference


def least_training_bytes(footprint: Footprint, settings: "TrainingSettings") -> int:
    """Of one card, without a sampler or a teacher."""
    one_pass = footprint.training_pass(settings.longest_pass, settings.gradient_checkpointing is not False)
    return int(CONTEXT_BYTES + held_bytes(footprint, settings) + one_pass / USABLE_SHARE)


def needs_shards(whole: Footprint, settings: "TrainingSettings", card_bytes: float) -> bool:
    return least_training_bytes(whole, settings) > card_bytes
