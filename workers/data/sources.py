"""Reads one source as problems: local files of any format, a data set of the Hub, or a generator."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

from workers.data import generators
from workers.data.cells import Cells
from workers.data.files import find_files, read_files
from workers.data.findings import Findings
from workers.data.formats import Hints, cell_text, header_names, is_among, read_row
from workers.data.generators import gym
from workers.data.hub import HubDataset
from workers.data.labels import LABEL_COLUMNS, are_verdicts
from workers.data.messages import is_trained
from workers.data.problem import Problem
from workers.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, DroppedRows, Marks, Record, Row, UnusableRow, plain_name
from workers.data.settings import Columns, Source
from workers.stage.errors import StageError

SKIP_HINT = " (bootstrap.skip_bad_rows=true counts and skips such rows)"
GENERATED_ROWS = {"train": 4096, "validation": 256, "test": 512}
LABELS_SAMPLED = 1000
NOT_SELECTED = "not_selected"


def check_available(source: Source) -> None:
    """Finds what is missing at planning time, when another stage's folder is still written `${out:NAME}`."""
    if source.path is not None and "${" not in source.path:
        find_files(source.path)
    if source.reasoning_gym is not None:
        gym.require_library()


class SourceReader:
    """Iterate once. `dropped`, `findings`, `revision` and `sft_only` are complete afterwards."""

    def __init__(self, source: Source, split: str, columns: Columns, seed: int, skip_bad_rows: bool) -> None:
        self._source, self._split, self._seed, self._skip_bad_rows = source, split, seed, skip_bad_rows
        self._columns = source.columns_over(columns)
        self._any_row_fits = False
        self.dropped = DroppedRows()
        self.findings = Findings()
        self.revision: str | None = None
        self.sft_only = 0
        """How many rows are marked so."""

    @property
    def guesses_prompt(self) -> bool:
        return self._columns.prompt is None and self._source.text_column is None

    def __iter__(self) -> Iterator[tuple[str, Problem]]:
        """Each problem with the place that it came from."""
        pattern = self._columns.demonstration_remove
        return self._read() if pattern is None else self._without(re.compile(pattern), self._read())

    def marks(self, problem: Problem) -> Marks:
        return {}

    def _without(self, pattern: re.Pattern[str], read: Iterable[tuple[str, Problem]]) -> Iterator[tuple[str, Problem]]:
        for place, problem in read:
            shown = [
                turn | {"content": pattern.sub("", turn["content"]).strip()} if is_trained(turn) else turn
                for turn in problem.demonstration
            ]
            emptied = any(t["role"] == "assistant" and not (t["content"] or "tool_calls" in t) for t in shown)
            if emptied and problem.answer is None:
                self.dropped.add("empty_answer", f"{place}, after task.demonstration_remove")
            else:
                yield place, replace(problem, demonstration=[] if emptied else shown)

    def _read(self) -> Iterator[tuple[str, Problem]]:
        source, role, columns = self._source, self._source.role_in(self._split), self._columns
        rows = source.rows or GENERATED_ROWS[role]
        if source.generator is not None:
            return self._numbered(generators.generate(source.generator, role, rows, self._seed))
        if source.reasoning_gym is not None:
            return self._numbered(gym.generate(source.reasoning_gym, source.args, role, rows, self._seed))
        if source.hub is not None:
            data = HubDataset(source, self._split)
            self.revision, records = data.revision, data.records()
        else:
            named = bool(columns.specs()) and source.text_column is None
            wanted = header_names(columns, source.text_column)
            records = read_files(source, wanted, named, self.findings.about_files.append)
        return islice(self._converted(self._selected(records)), source.rows)

    def _selected(self, records: Iterator[Record]) -> Iterator[Record]:
        for record in records:
            for name, values in (self._source.where or {}).items():
                if isinstance(record.row, dict) and not is_among(text := cell_text(record.row, name), values):
                    found = f"whose {name} is {text[:60]!r}" if text else f"which has no {name}"
                    self.dropped.add(NOT_SELECTED, f"{record.place}, {found}")
                    break
            else:
                yield record

    def _numbered(self, problems: Iterable[Problem]) -> Iterator[tuple[str, Problem]]:
        label = self._source.label
        return ((f"{label}, row {number}", problem) for number, problem in enumerate(problems, 1))

    def _converted(self, records: Iterator[Record]) -> Iterator[tuple[str, Problem]]:
        for (place, row, padded), hints in self._with_hints(records):
            try:
                if isinstance(row, UnusableRow):
                    raise row
                problem, cells = self._read_row(row, hints, padded)
                _check_size(problem)
                self.findings.add(problem, cells, place)
                yield place, problem
                self._any_row_fits = True
            except RecursionError:
                self._leave_out(place, UnusableRow("bad_json", "the row is nested too deeply"))
            except UnusableRow as fault:
                self._leave_out(place, fault)

    def _read_row(self, row: Row, hints: Hints, padded: bool) -> tuple[Problem, Cells]:
        return read_row(row, self._columns, hints, padded)

    def _with_hints(self, records: Iterator[Record]) -> Iterator[tuple[Record, Hints]]:
        """At the first row with a label, it looks ahead: one 0 or 1 does not show what the column means."""
        source = self._source
        where = frozenset(map(plain_name, source.where or ()))
        hints = Hints(source.text_column, source.label_column, source.tool_markup == "keep", where_columns=where)
        for record in records:
            if isinstance(record.row, dict) and Cells(record.row).find(*LABEL_COLUMNS):
                sample, fault = [record], None
                try:
                    sample.extend(islice(records, min(source.rows or LABELS_SAMPLED, LABELS_SAMPLED) - 1))
                except StageError as error:
                    fault = error  # It waits for its turn, after the faults of earlier rows.
                hints = replace(hints, verdicts=are_verdicts(list(self._labelled(sample))))
                yield from ((later, hints) for later in chain(sample, records))
                if fault:
                    raise fault
            else:
                yield record, hints

    def _labelled(self, records: Iterable[Record]) -> Iterator[tuple[object, str]]:
        for _, row, _ in records:
            if isinstance(row, dict):
                with suppress(UnusableRow, RecursionError):
                    problem, cells = read_row(row, self._columns, Hints(label_column=False))
                    for reply in list(filter(is_trained, problem.demonstration))[-1:]:
                        yield cells.peek(cells.find(*LABEL_COLUMNS)), reply["content"]

    def _leave_out(self, place: str, fault: UnusableRow) -> None:
        if fault.broken and not self._skip_bad_rows:
            hint = "" if fault.reason == "missing_column" and not self._any_row_fits else SKIP_HINT
            raise StageError(f"{place}: {fault}{hint}")
        self.dropped.add(fault.reason, f"{place}: {fault}" if fault.broken else place)


def _check_size(problem: Problem) -> None:
    if sum(len(turn["content"]) for turn in (*problem.messages, *problem.demonstration)) > MAX_ROW_CHARACTERS:
        raise UnusableRow("too_large", TOO_LARGE)
