"""Rows of metrics, gathered into a series for each name in bounded memory."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from orchestrator.formatting import LARGEST, finite
from orchestrator.records import Json
from orchestrator.report.blocks import Series

_MOST_METRICS_A_FILE = 1000
_MOST_HELD = 600_000
_MOST_STRETCHES = 2000
_Column = dict[float, float | None]


def series_of(rows: Iterable[Json], unit: str = "step") -> dict[str, Series]:
    return series_by_run((("", row) for row in rows), unit).get("", {})


def series_by_run(rows: Iterable[tuple[str, Json]], unit: str = "step") -> dict[str, dict[str, Series]]:
    """A step that stands twice, as after a resume, keeps its last measured value. Long series are thinned."""
    runs: dict[str, dict[str, _Column]] = defaultdict(dict)
    room, was_thinned = _MOST_HELD, False
    for run, row in rows:
        columns = runs[run]
        if (step := finite(row.get(unit))) is None:
            continue
        for name, value in flattened(row) if dict in map(type, row.values()) else row.items():
            # Millions of values pass here, so the commonest kind is spared a call.
            measured = (type(value) is float and -LARGEST < value < LARGEST) or finite(value) is not None
            if not (measured or value is None or isinstance(value, float)):
                continue
            if (column := columns.get(name)) is None:
                if name in (unit, "total_steps") or len(columns) >= _MOST_METRICS_A_FILE:
                    continue
                column = columns[name] = {}
            if measured:
                column[step] = value
            else:
                column.setdefault(step, None)
            room -= 1
        if room < 0:
            _thin(runs.values())
            room, was_thinned = _MOST_HELD, True
    if was_thinned:  # The end must be no denser than the rest.
        _thin(runs.values())
    return {
        run: {name: series for name, column in columns.items() if (series := _in_order(column))[0]}
        for run, columns in runs.items()
    }


def _thin(runs: Iterable[dict[str, _Column]]) -> None:
    places = [(columns, name) for columns in runs for name in columns]
    stretches = max(min(_MOST_STRETCHES, _MOST_HELD // 3 // len(places)), 4)
    for columns, name in places:
        if len(columns[name]) > 3 * stretches:
            columns[name] = _extremes(columns[name], stretches)


def _extremes(column: _Column, stretches: int) -> _Column:
    """The ends and, of each equally wide stretch of steps, the lowest value, the highest and one gap."""
    steps = sorted(column)
    measured = [step for step in steps if column[step] is not None]
    kept, width = [*measured[:1], *measured[-1:]], (steps[-1] - steps[0]) / stretches
    edges = [0, *(bisect_right(steps, steps[0] + n * width) for n in range(1, stretches)), len(steps)]
    for start, end in pairwise(edges):
        if values := [(value, step) for step in steps[start:end] if (value := column[step]) is not None]:
            kept += [min(values)[1], max(values, key=lambda pair: pair[0])[1]]
        if len(values) < end - start:
            kept.append(next(step for step in steps[start:end] if column[step] is None))
    return {step: column[step] for step in kept}


def _in_order(column: _Column) -> Series:
    steps = sorted(column)
    if None in column.values():
        kept = [step for last, step in pairwise(steps) if column[step] is not None or column[last] is not None]
        steps = kept if column[steps[0]] is None else [steps[0], *kept]
        if steps and column[steps[-1]] is None:
            steps.pop()
    return steps, [column[step] for step in steps]


def flattened(document: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested objects, and of lists of objects, under dotted names."""
    for name, value in document.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield from flattened({str(index): item for index, item in enumerate(value)}, f"{prefix}{name}.")
        elif isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
