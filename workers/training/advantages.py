"""How much better each episode did than the others on its problem."""

import math
import statistics
from collections.abc import Sequence


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Each reward's distance from the group's mean, in standard deviations."""
    # Rounding must not turn equal rewards into a signal, which the division would blow up.
    if not rewards or math.isclose(min(rewards), max(rewards), abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.pstdev(rewards)
    return [(reward - mean) / deviation for reward in rewards]
