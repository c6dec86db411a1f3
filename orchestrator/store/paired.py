"""A 95% interval for the difference between two settings, from their figures for the same problems."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

Runs = Sequence[Sequence[float]]
"""For each seed, a figure for each problem."""

_Z = NormalDist().inv_cdf(0.975)
_STUDENT = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447}
# The fewest differences of one sign that pass a two-sided sign test.
_FEWEST_DIFFERING = 6


class Difference(NamedTuple):
    mean: float
    low: float
    high: float
    is_sure: bool


def paired_difference(first: Runs, second: Runs) -> Difference:
    """The mean of `first` less that of `second`, as if the problems and the seeds were drawn anew. Takes two problems.

    Each source of error has its own Student's t (Banerjee's interval), since a few seeds say little of their spread.
    """
    ours, theirs = ([fmean(seeds) for seeds in zip(*runs, strict=True)] for runs in (first, second))
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    count, mean = len(differences), fmean(differences)
    # One unseen difference of each sign, as in Bonett and Price's interval: rare ones must not look certain.
    unseen = max(map(abs, differences)) or max(ours) - min(ours)
    squares = math.fsum((difference - mean) ** 2 for difference in differences) + 2 * unseen**2
    of_problems = _student(count - 1) ** 2 * squares / (count - 1) / count
    of_seeds = 0.0
    if freedom := len(first) + len(second) - 2:
        pooled = sum(variance(map(fmean, runs)) * (len(runs) - 1) for runs in (first, second) if runs[1:]) / freedom
        of_seeds = _student(freedom) ** 2 * pooled * (1 / len(first) + 1 / len(second))
    margin = math.sqrt(of_problems + of_seeds)
    is_sure = abs(mean) > margin and sum(map(bool, differences)) >= _FEWEST_DIFFERING
    return Difference(mean, mean - margin, mean + margin, is_sure)


def _student(freedom: int) -> float:
    """The 97.5th percentile. Beyond the table, Fisher's expansion is right to three digits."""
    first, second = (_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    third = (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384
    return _STUDENT.get(freedom) or _Z + first / freedom + second / freedom**2 + third / freedom**3
