"""Parallel coordinates: a line for each trial, through its value of each axis and its metric."""

import math
from typing import Any

from orchestrator.formatting import finite, setting
from orchestrator.report.axes import ScoredTrial, differing_words, is_logarithmic
from orchestrator.report.blocks import Block, ChartData, Charts, Note
from orchestrator.report.effects import Level, level_of

_MOST_AXES = 12
_MOST_NAMES = 12
_LEAST_TICK_GAP = 0.1
# Beside numbers, the names take this much of an axis, at its foot.
_NAMES_SHARE = 0.15


def parallel_blocks(metric: str, higher_wins: bool, trials: list[ScoredTrial]) -> list[Block]:
    names = dict.fromkeys(name for trial in trials for name in trial.params)
    levels = {name: [level_of(trial.params, name) for trial in trials] for name in names}
    varying = [name for name in names if len(set(levels[name])) > 1]
    if len(varying) < 2:
        return []
    columns = [_column(name, [t.params.get(name) for t in trials], levels[name]) for name in varying[:_MOST_AXES]]
    values = [trial.value for trial in trials]
    columns.append(_column(metric, values, [Level("", setting(value)) for value in values], may_be_log=False))
    chart: ChartData = {"name": metric, "higherWins": higher_wins, "runs": [t.run for t in trials], "columns": columns}
    words = (
        "A line is a completed trial, and the stronger the better. Click its point to highlight it. Drag along an "
        "axis to keep the lines that pass there, and double-click to see all again."
    )
    words += f" Only the first {_MOST_AXES} axes are drawn." if varying[_MOST_AXES:] else ""
    return [Charts("parallel", [chart]), Note(words)]


def _column(title: str, values: list[Any], levels: list[Level], *, may_be_log: bool = True) -> ChartData:
    """Heights go from 0 to 1. What is no number, or is not set, has a place of its own below the numbers."""
    numbers = sorted({value for value in values if finite(value) is not None})
    named = list(dict.fromkeys(level for value, level in zip(values, levels, strict=True) if finite(value) is None))
    named.sort(key=lambda level: (bool(level.key), level.label))
    if numbers:
        foot, places = _NAMES_SHARE * bool(named), [_NAMES_SHARE * n / len(named) for n in range(len(named))]
    else:
        foot, places = 0, [n / (len(named) - 1) for n in range(len(named))]
    scale = math.log if may_be_log and numbers and is_logarithmic(numbers) else float
    low, high = (scale(numbers[0]), scale(numbers[-1])) if numbers else (0, 0)
    heights = {n: foot + (1 - foot) * ((scale(n) - low) / (high - low) if high > low else 0.5) for n in numbers}
    ticks: list[tuple[float, str]] = []
    for number, height in heights.items():
        has_room = not ticks or min(height - ticks[-1][0], 1 - height) >= _LEAST_TICK_GAP
        ticks += [(height, setting(number))] if has_room or number == numbers[-1] else []
    if 0 < len(named) <= _MOST_NAMES:
        ticks += zip(places, differing_words([level.label for level in named]), strict=True)
    height_of = dict(zip(named, places, strict=True))
    pairs = list(zip(values, levels, strict=True))
    return {
        "title": title,
        "ticks": ticks,
        "values": [level.label if finite(value) is None else value for value, level in pairs],
        "heights": [round(height_of[level] if finite(value) is None else heights[value], 4) for value, level in pairs],
    }
