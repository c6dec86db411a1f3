"""The curves of the runs that a stage went on from, as its lineage.json names them."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.formatting import finite
from orchestrator.report.blocks import Line, Series
from orchestrator.report.series import series_of
from orchestrator.store.metrics import metrics_rows

_MOST_RECORD_BYTES = 1 << 20


@dataclass(frozen=True)
class Parent:
    name: str
    metrics: Path
    steps: float | None
    """The step at which the next run took over. None for its last."""


def parents_of(folder: str) -> list[Parent]:
    """Oldest first. Empty unless all can be read, since one that is left out would put the rest at the wrong steps."""
    stage = Path(folder)
    try:
        if not (record := stage / "lineage.json").is_file() or record.stat().st_size > _MOST_RECORD_BYTES:
            return []
        listed = json.loads(record.read_bytes())["parents"]
        parents = [Parent(str(own["name"]), stage / own["metrics"], finite(own.get("steps"))) for own in listed]
        inside = all(p.metrics.is_file() and p.metrics.resolve().is_relative_to(stage.resolve()) for p in parents)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return []
    return parents if inside else []


class Lineages:
    """Places branches after their parents. A parent of several branches is one line, which belongs to them all."""

    def __init__(self) -> None:
        self._lines: dict[str, Line] = {}

    @property
    def lines(self) -> list[Line]:
        return list(self._lines.values())

    def continued(self, branch: Line, parents: list[Parent]) -> Line:
        start: float = 0
        ends: dict[str, tuple[float, float | None]] = {}
        for parent in parents:
            last = parent.steps
            series = series_of(row for row in metrics_rows(parent.metrics) if last is None or row["step"] <= last)
            moved = _moved(series, start, ends)
            line = Line(f"{parent.name} (parent)", [], branch.stage, moved, is_parent=True)
            line = self._lines.setdefault(repr(line), line)
            line.runs.extend(run for run in branch.runs if run not in line.runs)
            start += max((steps[-1] for steps, _ in series.values()), default=0) if last is None else last
            ends = {name: (steps[-1], values[-1]) for name, (steps, values) in moved.items()}
        return replace(branch, series=_moved(branch.series, start, ends))


def _moved(series: dict[str, Series], start: float, ends: dict[str, tuple[float, float | None]]) -> dict[str, Series]:
    """`start` steps later. A curve sets out from its parent's last point, if that is where the parent was left."""
    moved: dict[str, Series] = {}
    for name, (steps, values) in series.items():
        joint = [ends[name]] if name in ends and ends[name][0] == start and steps[0] > 0 else []
        moved[name] = [*(x for x, _ in joint), *(start + x for x in steps)], [*(y for _, y in joint), *values]
    return moved
