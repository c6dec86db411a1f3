"""The metric against each axis, and against the model's size."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from orchestrator.report.model_size import in_short
from orchestrator.report.words import finite, setting
from orchestrator.store.documents import Json

_LEAST_TICK_GAP = 0.1
_MOST_NAMED_TICKS = 20


@dataclass
class Outcome:
    """A trial that has a metric."""

    run: str
    params: Json
    value: float
    interval: tuple[float, float] | None
    parameters: float | None


def axis_charts(metric: str, outcomes: list[Outcome]) -> list[Json]:
    charts = []
    for axis in dict.fromkeys(name for outcome in outcomes for name in outcome.params):
        own = [(outcome, outcome.params[axis]) for outcome in outcomes if axis in outcome.params]
        if any(value != own[0][1] for _, value in own):
            charts.append(_chart(axis, metric, own, [setting(value) for _, value in own]))
    sized = [(outcome, outcome.parameters) for outcome in outcomes if outcome.parameters]
    if len({size for _, size in sized}) > 1:
        charts.append(_chart("model size (parameters)", metric, sized, [in_short(size) for _, size in sized]))
    return charts


def is_logarithmic(values: list[float]) -> bool:
    """Whether the values lie more evenly on a logarithmic scale."""
    low, high = min(values), max(values)
    if low <= 0 or high < 8 * low:
        return False
    return median(values) < (math.sqrt(low) * math.sqrt(high) + (low + high) / 2) / 2


def _are_apart(places: list[float]) -> bool:
    """Whether each has room for a label."""
    return all(b - a >= _LEAST_TICK_GAP * (places[-1] - places[0]) for a, b in pairwise(places))


def _chart(title: str, metric: str, own: list[tuple[Outcome, Any]], labels: list[str]) -> Json:
    numeric = all(finite(value) is not None for _, value in own)
    places: dict[str, int] = {}
    xs = [value if numeric else places.setdefault(repr(value), len(places)) for _, value in own]
    by_x: dict[float, list[float]] = defaultdict(list)
    for x, (outcome, _) in zip(xs, own, strict=True):
        by_x[x].append(outcome.value)
    log = numeric and is_logarithmic(list(by_x))
    labelled = _are_apart(sorted(map(math.log, by_x) if log else by_x)) if numeric else len(by_x) <= _MOST_NAMED_TICKS
    return {
        "title": title,
        "metric": metric,
        "log": log,
        "ticks": sorted(dict(zip(xs, labels, strict=True)).items()) if labelled else [],
        "means": [(x, fmean(values)) for x, values in by_x.items() if len(by_x) <= _MOST_NAMED_TICKS and values[1:]],
        "points": [
            {"run": outcome.run, "x": x, "value": label, "y": outcome.value, "interval": outcome.interval}
            for x, label, (outcome, _) in zip(xs, labels, own, strict=True)
        ],
    }
