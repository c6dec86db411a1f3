"""95% confidence intervals. The unit is always a problem, never one of its samples."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

Interval = list[float]
_Z = NormalDist().inv_cdf(0.975)
# The fewest changes of one sign that pass a two-sided sign test: 2 / 2**6 is the first below 0.05.
_SIGN_TEST_MINIMUM = 6


def wilson_interval(shares: Sequence[float]) -> Interval | None:
    """Wilson's, which keeps a width at 0 and at 1. For shares between the two it errs on the wide side."""
    if not shares:
        return None
    mean, weight = fmean(shares), _Z**2 / len(shares)
    centre = (mean + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
    return [max(0.0, centre - margin) if mean > 0 else 0.0, min(1.0, centre + margin) if mean < 1 else 1.0]


def paired_interval(before: Sequence[float], after: Sequence[float]) -> Interval | None:
    """Of the mean of `after` less `before`."""
    gains = [new - old for old, new in zip(before, after, strict=True)]
    interval = _bonett_price(gains) if gains and _binary([*before, *after]) else student_interval(gains)
    changes = [gain for gain in gains if gain]
    # Equal changes have no spread to measure, so only their number can show that they are not chance.
    if interval and len(changes) < _SIGN_TEST_MINIMUM and all(math.isclose(one, changes[0]) for one in changes):
        return [min(0.0, interval[0]), max(0.0, interval[1])]
    return interval


def _bonett_price(gains: Sequence[float]) -> Interval:
    """One win and one loss are added, which keeps the interval honest on few problems."""
    count = len(gains) + 2
    wins, losses = (gains.count(1) + 1) / count, (gains.count(-1) + 1) / count
    margin = _Z * math.sqrt((wins + losses - (wins - losses) ** 2) / count)
    return [max(-1.0, wins - losses - margin), min(1.0, wins - losses + margin)]


def student_interval(values: Sequence[float]) -> Interval | None:
    if len(values) < 2:
        return None
    margin = _t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return [fmean(values) - margin, fmean(values) + margin]


def _binary(values: Sequence[float]) -> bool:
    return set(values) <= {0, 1}


def _t_quantile(freedom: int) -> float:
    """Student's at 0.975: from the table where Fisher's expansion is off by more than 0.1%."""
    if freedom <= 5:
        return (12.706, 4.303, 3.182, 2.776, 2.571)[freedom - 1]
    terms = [(_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96]
    terms.append((3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384)
    return _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
