"""What reading a source took for what, and what it left out, for the log and the stage's result."""

from collections import Counter
from dataclasses import dataclass, field

from workers.data.cells import Cells, is_long_text
from workers.data.problem import Problem
from workers.data.records import Layout

PARTS = ("text", "prompt", "tools", "answer", "demonstration", "rejected", "label")
# Rows whose keys are data, such as ids, would otherwise fill the log.
MOST = 40


@dataclass
class Findings:
    about_files: list[str] = field(default_factory=list)
    _layouts: Counter[tuple[tuple[str, str], ...]] = field(default_factory=Counter)
    _unused: dict[str, bool] = field(default_factory=dict)
    """Whether each holds long text."""
    _notes: Counter[str] = field(default_factory=Counter)
    _first_places: dict[str, str] = field(default_factory=dict)

    def add(self, problem: Problem, cells: Cells, place: str) -> None:
        taken = cells.taken
        absent = {"answer": problem.answer is None, "demonstration": not (problem.demonstration or problem.rejected)}
        self._layouts[tuple((part, taken[part]) for part in PARTS if part in taken and not absent.get(part))] += 1
        for name in cells.unused():
            if name in self._unused or len(self._unused) < 10 * MOST:
                self._unused[name] = self._unused.get(name) or is_long_text(cells.row[name])
        for note in sorted(cells.notes):
            note = note if note in self._notes or len(self._notes) < MOST else "have other parts that are left out"
            self._notes[note] += 1
            self._first_places.setdefault(note, place)

    def layouts(self) -> list[Layout]:
        return [{"rows": rows, "columns": dict(taken)} for taken, rows in self._layouts.most_common()]

    def unused_columns(self) -> list[str]:
        return list(self._unused)

    def long_columns(self) -> list[str]:
        """verl's `extra_info` is meant for the reward alone."""
        return [name for name, is_long in self._unused.items() if is_long and name != "extra_info"]

    def notes(self) -> list[str]:
        counted = [f"{rows:,} rows {note} (first at {self._first_places[note]})" for note, rows in self._notes.items()]
        return self.about_files + counted

    def describe(self) -> list[str]:
        lines = []
        for layout in self.layouts():
            columns = layout["columns"]
            parts = PARTS[:1] if "text" in columns else ("prompt", "answer", "demonstration")
            said = "; ".join(f"{part}: {columns.get(part, 'none')}" for part in dict.fromkeys((*parts, *columns)))
            lines.append(f"{layout['rows']:,} rows with {'plain ' * ('text' in columns)}{said}".replace("\n", "\\n"))
        if self._unused:
            names = (name + " (long text)" * is_long for name, is_long in self._unused.items())
            lines.append(f"columns left unused, which only a reward sees: {', '.join(names)}")
        return lines + self.notes()
