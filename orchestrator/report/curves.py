"""Series of metrics, turned into the curves that the page overlays."""

import re
from collections import defaultdict
from itertools import pairwise

from orchestrator.report.blocks import Block, ChartData, Curves, Line, Note, Series

_MOST_POINTS = 800_000
_MOST_POINTS_A_CURVE = 2000
_LEAST_POINTS_A_CURVE = 24
EVALUATION = re.compile(r"(eval|val)/(.*/)?avg@\d+$")
_BOOKKEEPING = re.compile(r"(time|timing|progress|batch)/|peak_memory|timestamp|.*(/max|/min|_count|policy_version)")
# In the order in which they are shown.
_INTEREST = (
    EVALUATION,
    re.compile(r"(reward/all/mean|avg_reward|reward)$"),
    re.compile(r"((eval|val|validation|train|avg)[/_.](.*/)?)?(loss|accuracy|acc|score)$"),
    re.compile(r"(entropy|kl|decode_len/all/mean|effective_batch_size/all)$"),
    re.compile(r"[^/]*(/all(/mean)?)?$"),
    re.compile(""),
)


def curve_blocks(lines: list[Line], ranking_metrics: set[str]) -> list[Block]:
    lines = [line for line in lines if line.series]
    if not lines:
        return []
    charts = _charts(lines)
    most = _points_a_curve([len(steps) for line in lines for steps, _ in line.series.values()])
    shared_steps: dict[tuple[float, ...], int] = {}

    def packed(index: int, metric: str) -> list[object]:
        steps, values = _thinned(lines[index].series[metric], most)
        short = [float(f"{value:.6g}") if isinstance(value, float) else value for value in values]
        return [index, shared_steps.setdefault(tuple(steps), len(shared_steps)), short]

    def interest(key: tuple[str, str, str]) -> tuple[bool, bool, int]:
        metric = key[1]
        values = (value for index in charts[key] for value in lines[index].series[metric][1] if value is not None)
        first = next(values)
        place = next(place for place, pattern in enumerate(_INTEREST) if pattern.match(metric))
        constant = all(value == first for value in values)
        return constant, bool(_BOOKKEEPING.match(metric)), -1 if metric in ranking_metrics else place

    data: ChartData = {
        "runs": list(dict.fromkeys(run for line in lines for run in line.runs)),
        "lines": [
            {"name": line.name, "runs": line.runs, "unit": line.unit} | ({"parent": True} if line.is_parent else {})
            for line in lines
        ],
        "charts": [
            {"stage": key[0], "metric": key[1], "series": [packed(index, key[1]) for index in charts[key]]}
            for key in sorted(charts, key=interest)
        ],
        "steps": list(shared_steps),
    }
    thinned = any(len(steps) > most for line in lines for steps, _ in line.series.values())
    note = Note(f"Long curves are thinned to about {most:,} points, which keep the ends and the local extremes.")
    return [Curves(data), *([note] if thinned else [])]


def _charts(lines: list[Line]) -> dict[tuple[str, str, str], list[int]]:
    """The lines of each stage, metric and unit."""
    charts: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    stages = list(dict.fromkeys(line.stage for line in lines if line.stage))
    for index, line in sorted(enumerate(lines), key=lambda pair: not pair[1].stage):
        for metric in line.series:
            joined = [] if line.stage else [stage for stage in stages if (stage, metric, line.unit) in charts]
            for stage in joined or [line.stage]:
                charts[stage, metric, line.unit].append(index)
    return charts


def _points_a_curve(lengths: list[int]) -> int:
    """As many as the page has room for, given that short curves do not use their share."""
    room = _MOST_POINTS
    for done, length in enumerate(sorted(lengths)):
        if (share := room // (len(lengths) - done)) < min(length, _MOST_POINTS_A_CURVE):
            return max(share, _LEAST_POINTS_A_CURVE)
        room -= min(length, _MOST_POINTS_A_CURVE)
    return _MOST_POINTS_A_CURVE


def _thinned(series: Series, most: int) -> Series:
    """The lowest and the highest value of each stretch, so that no spike is lost, and the gaps between them."""
    steps, values = series
    if len(steps) <= most:
        return series
    size = -(-2 * len(steps) // most)
    chosen = {0, len(steps) - 1}
    for start in range(0, len(steps), size):
        stretch = values[start : start + size]
        if measured := [value for value in stretch if value is not None]:
            chosen.add(start + stretch.index(min(measured)))
            chosen.add(start + stretch.index(max(measured)))
    if None in values:
        chosen.update(values.index(None, a) for a, b in pairwise(sorted(chosen)) if None in values[a:b])
    kept = sorted(chosen)
    return [steps[index] for index in kept], [values[index] for index in kept]
