"""What happens at a step, as a function of the step alone. A resumed run therefore needs no other position."""

import functools
import hashlib
import json
import math
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from workers.data.problem import Problem

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.training.settings import TrainingSettings

T = TypeVar("T")


def batch_at(items: Sequence[T], size: int, seed: int, step: int) -> list[T]:
    """The items of a step, counted from 1, out of an endless row of shuffled epochs."""
    places = (divmod(place, len(items)) for place in range((step - 1) * size, step * size))
    return [items[_shuffled(len(items), seed, epoch)[index]] for epoch, index in places]


def digest(problems: Sequence[Problem]) -> str:
    """Stands for the problems in their order, which is what gives a step its meaning."""
    hashed = hashlib.sha256()
    for problem in problems:
        hashed.update(json.dumps([problem.messages, problem.answer, problem.demonstration], sort_keys=True).encode())
    return hashed.hexdigest()[:16]


def learning_rate_at(settings: "TrainingSettings", step: int, total_steps: int) -> float:
    warmup = math.ceil(settings.warmup_ratio * total_steps)
    if step <= warmup:
        return settings.learning_rate * step / warmup
    gone = (step - warmup - 1) / (total_steps - warmup)
    shares = {"constant": 1.0, "linear": 1 - gone, "cosine": (1 + math.cos(math.pi * gone)) / 2}
    return settings.learning_rate * shares[settings.schedule]


@functools.lru_cache(maxsize=32)
def _shuffled(length: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(length), length)
