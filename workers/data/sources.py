"""Reads one source, of any kind, as problems."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from workers.data import generators, gym
from workers.data.formats import header_names, to_problem
from workers.data.hub import HubData
from workers.data.problem import Problem
from workers.data.readers import find_files, read_files
from workers.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, Dropped, Record, Unusable
from workers.data.settings import Columns, Source
from workers.stage.errors import StageError

SKIP_HINT = " (bootstrap.skip_bad_rows=true counts and skips such rows)"
GENERATED_ROWS = {"train": 4096, "validation": 256, "test": 512}


def check_available(source: Source) -> None:
    """Finds what is missing at planning time, when another stage's folder is still written `${out:NAME}`."""
    if source.path is not None and "${" not in source.path:
        find_files(source.path)
    if source.reasoning_gym is not None:
        gym.require_library()


class SourceReader:
    """Iterate once. `dropped` and `revision` are complete afterwards."""

    def __init__(self, source: Source, split: str, columns: Columns, seed: int, skip_bad_rows: bool) -> None:
        self._source, self._split, self._seed, self._skip_bad_rows = source, split, seed, skip_bad_rows
        self._columns = source.columns_over(columns)
        self._any_row_fits = False
        self.dropped = Dropped()
        self.revision: str | None = None

    def __iter__(self) -> Iterator[tuple[str, Problem]]:
        """Each problem with the place that it came from."""
        pattern = self._columns.demonstration_remove
        return self._read() if pattern is None else self._without(re.compile(pattern), self._read())

    def _without(self, pattern: re.Pattern[str], read: Iterable[tuple[str, Problem]]) -> Iterator[tuple[str, Problem]]:
        for place, problem in read:
            shown = [
                turn | {"content": pattern.sub("", turn["content"]).strip()} if turn["role"] == "assistant" else turn
                for turn in problem.demonstration
            ]
            emptied = any(t["role"] == "assistant" and not (t["content"] or "tool_calls" in t) for t in shown)
            if emptied and problem.answer is None:
                self.dropped.add("empty_answer", f"{place}, after task.demonstration_remove")
            else:
                yield place, replace(problem, demonstration=[] if emptied else shown)

    def _read(self) -> Iterator[tuple[str, Problem]]:
        source, role = self._source, self._source.role_in(self._split)
        rows = source.rows or GENERATED_ROWS[role]
        if source.generator is not None:
            return self._numbered(generators.generate(source.generator, role, rows, self._seed))
        if source.reasoning_gym is not None:
            return self._numbered(gym.generate(source.reasoning_gym, source.args, role, rows, self._seed))
        if source.hub is not None:
            data = HubData(source, self._split)
            self.revision = data.revision
            return islice(self._converted(data.records()), source.rows)
        return islice(self._converted(read_files(source, header_names(self._columns))), source.rows)

    def _numbered(self, problems: Iterable[Problem]) -> Iterator[tuple[str, Problem]]:
        label = self._source.label
        return ((f"{label}, row {number}", problem) for number, problem in enumerate(problems, 1))

    def _converted(self, records: Iterable[Record]) -> Iterator[tuple[str, Problem]]:
        for place, row in records:
            try:
                if isinstance(row, Unusable):
                    raise row
                yield place, _within_limit(to_problem(row, self._columns))
                self._any_row_fits = True
            except RecursionError:
                self._leave_out(place, Unusable("bad_json", "the row is nested too deeply"))
            except Unusable as fault:
                self._leave_out(place, fault)

    def _leave_out(self, place: str, fault: Unusable) -> None:
        if fault.broken and not self._skip_bad_rows:
            hint = "" if fault.reason == "missing_column" and not self._any_row_fits else SKIP_HINT
            raise StageError(f"{place}: {fault}{hint}")
        self.dropped.add(fault.reason, f"{place}: {fault}" if fault.broken else place)


def _within_limit(problem: Problem) -> Problem:
    if sum(len(turn["content"]) for turn in (*problem.messages, *problem.demonstration)) > MAX_ROW_CHARACTERS:
        raise Unusable("too_large", TOO_LARGE)
    return problem
