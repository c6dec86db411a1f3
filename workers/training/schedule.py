"""The learning rate of each step."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.training.settings import TrainingSettings


def learning_rate_at(settings: "TrainingSettings", step: int, total_steps: int) -> float:
    warmup = _warmup_steps(settings, total_steps)
    if step <= warmup:
        return settings.learning_rate * step / warmup
    if step <= (steady := steps_before_decay(settings, total_steps)):
        return settings.learning_rate
    if settings.schedule == "wsd":  # Its decay may be a single step, so the first is below the peak already.
        share = 1 - (step - steady) / (total_steps - steady + 1)
    else:
        gone = (step - warmup - 1) / (total_steps - warmup)
        share = 1 - gone if settings.schedule == "linear" else (1 + math.cos(math.pi * gone)) / 2
    return settings.min_learning_rate + (settings.learning_rate - settings.min_learning_rate) * share


def steps_before_decay(settings: "TrainingSettings", total_steps: int) -> int:
    """The last step before the learning rate falls. A longer run never has an earlier one."""
    if settings.schedule == "constant":
        return total_steps
    decay = math.ceil(round(settings.decay_ratio * total_steps, 6)) if settings.schedule == "wsd" else total_steps
    return max(total_steps - decay, min(_warmup_steps(settings, total_steps), total_steps))


def _warmup_steps(settings: "TrainingSettings", total_steps: int) -> int:
    return settings.warmup_steps or math.ceil(settings.warmup_ratio * total_steps)
