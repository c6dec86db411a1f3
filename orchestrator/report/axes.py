"""The metric against each axis, and against the model's size."""

import functools
import json
import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

from orchestrator.formatting import finite, setting
from orchestrator.records import Json, StageRow
from orchestrator.report.blocks import ChartData

_LEAST_TICK_GAP = 0.1
_MOST_NAMED_TICKS = 20
_MOST_HEADER_BYTES = 16 << 20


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
        if any(value != own[0][1] for _, value in own):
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
    return {
        "title": title,
        "metric": metric,
        "log": log,
        "ticks": sorted(dict(zip(xs, labels, strict=True)).items()) if labelled else [],
        "means": [(x, fmean(values)) for x, values in by_x.items() if len(by_x) <= _MOST_NAMED_TICKS and values[1:]],
        "points": [
            {"run": trial.run, "x": x, "value": label, "y": trial.value, "interval": trial.interval}
            for x, label, (trial, _) in zip(xs, labels, own, strict=True)
        ],
    }


def parameter_count(stages: dict[str, StageRow]) -> float | None:
    """`parameters` in a stage's result, or else a count of the weights that `fetch` got. Never a guess from a name."""
    for stage in stages.values():
        if (count := finite((stage["result"] or {}).get("parameters"))) and count > 0:
            return count
    folder = stages["fetch"]["path"] if "fetch" in stages else None
    return _weights_in(Path(folder, "model")) if folder else None


def _short_count(count: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if count >= pair[0]), (1, ""))
    return f"{count / size:.3g}{suffix}"


@functools.cache
def _weights_in(folder: Path) -> float | None:
    """A safetensors file starts with the length of a JSON header, which holds every tensor's shape."""
    count = 0
    try:
        for path in filter(Path.is_file, folder.glob("*.safetensors")):
            with path.open("rb") as file:
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MOST_HEADER_BYTES)))
            count += sum(
                math.prod(map(int, tensor["shape"])) for name, tensor in header.items() if name != "__metadata__"
            )
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
    return finite(count) if count > 0 else None
