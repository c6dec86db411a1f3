"""Reads one source, of any kind, as problems."""

from collections.abc import Iterable, Iterator
from itertools import islice

from workers.command import StageError
from workers.data import generators
from workers.data.formats import header_names, to_problem
from workers.data.hub import HubData
from workers.data.problem import Problem
from workers.data.records import Dropped, Record, Unusable
from workers.data.settings import Columns, Source

GENERATED_ROWS = {"train": 4096, "validation": 256, "test": 512}


class SourceReader:
    """Iterate once. `dropped` and `revision` are complete afterwards."""

    def __init__(self, source: Source, split: str, columns: Columns, seed: int, skip_bad_rows: bool) -> None:
        self._source, self._split, self._seed, self._skip_bad_rows = source, split, seed, skip_bad_rows
        self._columns = source.columns_over(columns)
        self.dropped = Dropped()
        self.revision: str | None = None

    def __iter__(self) -> Iterator[tuple[str, Problem]]:
        """Each problem with the place that it came from."""
        source, role = self._source, self._source.role_in(self._split)
        rows = source.rows or GENERATED_ROWS[role]
        if source.generator is not None:
            return self._numbered(generators.generate(source.generator, role, rows, self._seed))
        if source.reasoning_gym is not None:
            from workers.data import gym

            return self._numbered(gym.generate(source.reasoning_gym, source.args, role, rows, self._seed))
        if source.hub is not None:
            data = HubData(source, self._split)
            self.revision = data.revision
            return islice(self._converted(data.records()), source.rows)
        from workers.data.readers import read_files

        return islice(self._converted(read_files(source, header_names(self._columns))), source.rows)

    def _numbered(self, problems: Iterable[Problem]) -> Iterator[tuple[str, Problem]]:
        label = self._source.label
        return ((f"{label}, row {number}", problem) for number, problem in enumerate(problems, 1))

    def _converted(self, records: Iterable[Record]) -> Iterator[tuple[str, Problem]]:
        for place, row in records:
            try:
                if isinstance(row, Unusable):
                    raise row
                yield place, to_problem(row, self._columns)
            except RecursionError:
                self._leave_out(place, Unusable("bad_json", "the row is nested too deeply"))
            except Unusable as fault:
                self._leave_out(place, fault)

    def _leave_out(self, place: str, fault: Unusable) -> None:
        if fault.broken and not self._skip_bad_rows:
            raise StageError(
                f"{place}: {fault}\nIf only some rows are like this, bootstrap.skip_bad_rows=true counts and skips them."
            )
        self.dropped.add(fault.reason, f"{place}: {fault}" if fault.broken else place)
