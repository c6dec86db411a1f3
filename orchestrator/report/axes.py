"""The metric against each axis, and against the model's size."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from orchestrator.formatting import finite, setting
from orchestrator.records import Json
from orchestrator.report.blocks import ChartData
from orchestrator.report.effects import level_of

_LEAST_TICK_GAP = 0.1
_MOST_NAMED_TICKS = 20
_LONGEST_TICK = 18


@dataclass
class ScoredTrial:
    run: str
    params: Json
    value: float
    interval: tuple[float, float] | None
    parameters: float | None


def axis_charts(metric: str, trials: list[ScoredTrial]) -> list[ChartData]:
    charts = []
    for axis in dict.fromkeys(name for trial in trials for name in trial.params):
        own = [(trial, trial.params[axis]) for trial in trials if axis in trial.params]
        is_scale = all(finite(value) is not None for _, value in own) and len({value for _, value in own}) > 1
        if len(own) < len(trials) and not is_scale:  # A scale has no place for a trial that lacks the axis.
            labels = [level_of(trial.params, axis).label for trial in trials]
            charts.append(_chart(axis, metric, list(zip(trials, labels, strict=True)), labels))
        elif any(value != own[0][1] for _, value in own):
            charts.append(_chart(axis, metric, own, [setting(value) for _, value in own]))
    sized = [(trial, trial.parameters) for trial in trials if trial.parameters]
    if len({size for _, size in sized}) > 1:
        charts.append(_chart("model size (parameters)", metric, sized, [_short_count(size) for _, size in sized]))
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


def _chart(title: str, metric: str, own: list[tuple[ScoredTrial, Any]], labels: list[str]) -> ChartData:
    numeric = all(finite(value) is not None for _, value in own)
    places: dict[str, int] = {}
    xs = [value if numeric else places.setdefault(repr(value), len(places)) for _, value in own]
    by_x: dict[float, list[float]] = defaultdict(list)
    for x, (trial, _) in zip(xs, own, strict=True):
        by_x[x].append(trial.value)
    log = numeric and is_logarithmic(list(by_x))
    labelled = _are_apart(sorted(map(math.log, by_x) if log else by_x)) if numeric else len(by_x) <= _MOST_NAMED_TICKS
    names = labels if numeric else differing_words(labels)
    return {
        "title": title,
        "metric": metric,
        "log": log,
        "ticks": sorted(dict(zip(xs, names, strict=True)).items()) if labelled else [],
        "means": [(x, fmean(values)) for x, values in by_x.items() if len(by_x) <= _MOST_NAMED_TICKS and values[1:]],
        "points": [
            {"run": trial.run, "x": x, "value": label, "y": trial.value, "interval": trial.interval}
            for x, label, (trial, _) in zip(xs, labels, own, strict=True)
        ],
    }


def differing_words(labels: list[str]) -> list[str]:
    """Long labels, without the words with which all of them start and end."""
    words = [re.findall(r"[^/_ -]+[/_ -]*|[/_ -]+", label) for label in labels]
    if max(map(len, labels)) <= _LONGEST_TICK or len(set(labels)) < 2:
        return labels
    spare = min(map(len, words)) - 1
    start = next((n for n in range(spare) if len({own[n] for own in words}) > 1), max(spare, 0))
    end = next((n for n in range(spare - start) if len({own[-1 - n] for own in words}) > 1), max(spare - start, 0))
    return ["…" * bool(start) + "".join(own[start : len(own) - end]) + "…" * bool(end) for own in words]


def _short_count(count: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if count >= pair[0]), (1, ""))
    return f"{count / size:.3g}{suffix}"
