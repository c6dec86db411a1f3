"""Reads one source as problems: local files of any format, a data set of the Hub, or a generator."""

import difflib
import glob
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from workers.data import generators
from workers.data.formats import header_names, to_problem
from workers.data.generators import gym
from workers.data.hub import HubDataset
from workers.data.json_files import read_json
from workers.data.problem import Problem
from workers.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, DroppedRows, Record, UnusableRow
from workers.data.settings import Columns, Source
from workers.data.tables import read_table
from workers.data.text_files import TextFile
from workers.stage.errors import StageError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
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
        self.dropped = DroppedRows()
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
            data = HubDataset(source, self._split)
            self.revision = data.revision
            return islice(self._converted(data.records()), source.rows)
        return islice(self._converted(read_files(source, header_names(self._columns))), source.rows)

    def _numbered(self, problems: Iterable[Problem]) -> Iterator[tuple[str, Problem]]:
        label = self._source.label
        return ((f"{label}, row {number}", problem) for number, problem in enumerate(problems, 1))

    def _converted(self, records: Iterable[Record]) -> Iterator[tuple[str, Problem]]:
        for place, row in records:
            try:
                if isinstance(row, UnusableRow):
                    raise row
                yield place, _within_limit(to_problem(row, self._columns))
                self._any_row_fits = True
            except RecursionError:
                self._leave_out(place, UnusableRow("bad_json", "the row is nested too deeply"))
            except UnusableRow as fault:
                self._leave_out(place, fault)

    def _leave_out(self, place: str, fault: UnusableRow) -> None:
        if fault.broken and not self._skip_bad_rows:
            hint = "" if fault.reason == "missing_column" and not self._any_row_fits else SKIP_HINT
            raise StageError(f"{place}: {fault}{hint}")
        self.dropped.add(fault.reason, f"{place}: {fault}" if fault.broken else place)


def _within_limit(problem: Problem) -> Problem:
    if sum(len(turn["content"]) for turn in (*problem.messages, *problem.demonstration)) > MAX_ROW_CHARACTERS:
        raise UnusableRow("too_large", TOO_LARGE)
    return problem


def find_files(pattern: str) -> list[Path]:
    """A file, the matches of a glob, or the data files in a folder."""
    path = Path(pattern).expanduser()
    if path.is_file():
        files = [path]
    elif path.is_dir():
        # Hidden folders hold stale copies, such as Jupyter's checkpoints.
        shown = (file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts))
        files = sorted(file for file in shown if file.is_file() and _format(file) in FORMATS)
    else:
        files = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
    if not files:
        raise StageError(f"{pattern} names no data file{_hint(path)}")
    for file in files:
        # Excel gives its "Unicode text", which is TSV, the name .txt.
        if _format(file) not in (*FORMATS, ".txt"):
            raise StageError(f"{file} is not of a known format. Save it as one of {', '.join(FORMATS)}")
    return files


def read_files(source: Source, wanted: set[str]) -> Iterator[Record]:
    for path in find_files(str(source.path)):
        kind = _format(path)
        try:
            if kind == ".parquet":
                yield from _read_parquet(path)
            elif "json" in kind:
                yield from read_json(TextFile(path, source.encoding), wanted, named_as_lines=kind != ".json")
            else:
                usual = "," if kind == ".csv" else "\t"
                yield from read_table(TextFile(path, source.encoding), wanted, source.delimiter, usual)
        except OSError as error:
            raise StageError(f"cannot read {path}: {error.strerror or error}") from None


def _read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(f"{path}, row {number}", row)
    except pyarrow.ArrowException as error:
        raise StageError(f"{path} is not a readable Parquet file: {error}") from None


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _hint(path: Path) -> str:
    neighbours = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
    if near := difflib.get_close_matches(path.name, neighbours, n=1):
        return f". Did you mean {path.with_name(near[0])}?"
    if len(path.parts) == 2 and not path.suffix:
        return f". A data set of the Hub is written '{{hub: {path}}}'"
    return ""
