"""The built-in values of `rl.advantage`."""

import math
import statistics
from collections.abc import Sequence

from workers.methods.rl.algorithm import Group


def group_mean(group: Group, scale_advantages: bool) -> list[float]:
    return group_advantages(group.rewards, scaled=scale_advantages)


def leave_one_out(group: Group) -> list[float]:
    """Each reward less the mean of the others."""
    size = len(group.rewards)
    return [gap * size / max(1, size - 1) for gap in group_advantages(group.rewards, scaled=False)]


def group_advantages(rewards: Sequence[float], *, scaled: bool = True) -> list[float]:
    """Each reward's distance from the group's mean; if `scaled`, in standard deviations."""
    # Rounding must not turn equal rewards into a signal, which the division would blow up.
    if not rewards or math.isclose(min(rewards), max(rewards), abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.pstdev(rewards) if scaled else 1.0
    return [(reward - mean) / deviation for reward in rewards]
