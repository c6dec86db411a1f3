"""The least GPU memory that a stage trains in, and so whether it is sharded. `plan` asks too: it imports no torch."""

from typing import TYPE_CHECKING

from workers.models.memory import CONTEXT_BYTES, USABLE_SHARE, Footprint

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.training.settings import TrainingSettings


def longest_pass(settings: "TrainingSettings") -> int:
    """The most tokens that cannot be split among passes: a sequence, or the two of a pair."""
    has_pairs = settings.stage == "dpo" and getattr(settings, "loss", None) != "kto"
    return settings.max_length * (2 if has_pairs else 1)


def held_bytes(footprint: Footprint, settings: "TrainingSettings") -> int:
    """Between passes: the weights, the optimizer, and the starting weights where a loss needs them."""
    reference = footprint.trained_copy if getattr(settings, "keeps_reference", False) else 0
    return footprint.weights + footprint.optimizer + reference


def least_training_bytes(footprint: Footprint, settings: "TrainingSettings") -> int:
    """Of one card, without a sampler or a teacher."""
    one_pass = footprint.training_pass(longest_pass(settings), settings.gradient_checkpointing is not False)
    return int(CONTEXT_BYTES + held_bytes(footprint, settings) + one_pass / USABLE_SHARE)


def needs_shards(whole: Footprint, settings: "TrainingSettings", card_bytes: float) -> bool:
    return least_training_bytes(whole, settings) > card_bytes
