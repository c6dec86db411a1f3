"""Asynchronous successive halving: a contestant goes on from a rung only if it is among the best to have reached it."""

import math
from collections.abc import Sequence


def rung_reached(step: float, min_step: int, factor: int) -> int | None:
    """The highest of min_step, min_step * factor, ... that is not above `step`."""
    rung = min_step
    while rung * factor <= step:
        rung *= factor
    return rung if rung <= step else None


def goes_on(score: float, rivals: Sequence[float], factor: int) -> bool:
    """Higher is better. The first to arrive goes on, and so does one that ties with another that would."""
    return sum(rival > score for rival in rivals) < math.ceil((len(rivals) + 1) / factor)
