"""ASHA: a trial is promoted from a rung only if it is among the best to have reached it."""

import math
from collections.abc import Sequence
from pathlib import Path

from orchestrator.plan.settings import PruneSettings
from orchestrator.records import Json
from orchestrator.store.metrics import is_number, parsed_rows, value_at

_REMEMBERED_BYTES = 256


def rung_reached(step: float, min_step: int, factor: int) -> int | None:
    """The highest of min_step, min_step * factor, ... that is not above `step`."""
    rung = min_step
    while rung * factor <= step:
        rung *= factor
    return rung if rung <= step else None


def is_promoted(score: float, others: Sequence[float], factor: int) -> bool:
    """Higher is better. The first to arrive is promoted, and a tie counts in a trial's favour."""
    return sum(other > score for other in others) < math.ceil((len(others) + 1) / factor)


class Curve:
    """Follows a metrics file as it grows, and keeps one metric's value at each rung."""

    def __init__(self, path: Path, settings: PruneSettings) -> None:
        self.path = path
        self.at_rung: dict[int, float] = {}
        """The first value at or after each rung. One that comes after several rungs counts for the last alone."""
        self.names: set[str] = set()
        self.has_values = False
        self._settings = settings
        self._offset, self._last_bytes = 0, b""
        self._step, self._steps_done, self._total_steps = 0.0, 0.0, math.inf

    @property
    def is_over(self) -> bool:
        """It has reached its `total_steps`, so that stopping it would save nothing."""
        return self._steps_done >= self._total_steps

    def skip_present_rows(self) -> None:
        self.read()
        self.at_rung.clear()
        self.has_values, self._total_steps = False, math.inf

    def read(self) -> list[int]:
        """Read the rows added since the last call. Returns the rungs that have a new value."""
        before = dict(self.at_rung)
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset - len(self._last_bytes))
                if file.read(len(self._last_bytes)) != self._last_bytes:
                    # Written anew, as after a resume from an earlier checkpoint.
                    self._offset, self._last_bytes = file.seek(0), b""
                    self.at_rung.clear()
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    self._offset, self._last_bytes = self._offset + len(line), line[-_REMEMBERED_BYTES:]
                    for row in parsed_rows([line]):
                        self._take(row)
        except OSError:
            return []
        return [rung for rung, value in self.at_rung.items() if before.get(rung) != value]

    def _take(self, row: Json) -> None:
        step, value = row["step"], value_at(row, self._settings.metric)
        self._steps_done = step
        if is_number(row.get("total_steps")):
            self._total_steps = row["total_steps"]
        if not is_number(value):
            self.names.update(() if self.has_values else (name for name in row if is_number(row[name])))
            return
        if step < self._step:
            self.at_rung = {rung: kept for rung, kept in self.at_rung.items() if rung < step}
        self._step, self.has_values = step, True
        if rung := rung_reached(step, self._settings.min_step, self._settings.factor):
            self.at_rung.setdefault(rung, value)
