"""How much better each episode did than the others on its problem."""

import math
import statistics
from collections.abc import Sequence


def group_advantages(rewards: Sequence[float], *, scaled: bool = True) -> list[float]:
    """Each reward's distance from the group's mean; if `scaled`, in standard deviations."""
    # Rounding must not turn equal rewards into a signal, which the division would blow up.
    if not rewards or math.isclose(min(rewards), max(rewards), abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.pstdev(rewards) if scaled else 1.0
    return [(reward - mean) / deviation for reward in rewards]


def pulled_towards(
    advantages: Sequence[float], logprobs: Sequence[float], guide_logprobs: Sequence[float], weight: float
) -> list[float]:
    """Tokens' advantages with a KL term: the policy gradient of the term is the gradient of KL(policy || guide)."""
    tokens = zip(advantages, logprobs, guide_logprobs, strict=True)
    return [advantage + weight * (guide - own) for advantage, own, guide in tokens]
