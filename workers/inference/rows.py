"""Reads the file that is to be labelled. Unlike a training source, it loses no row and no cell."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from workers.data.cells import parsed
from workers.data.files import DOCUMENTS, find_files, format_of, read_files
from workers.data.formats import header_names
from workers.data.problem import Problem
from workers.data.records import AsTyped, Record, Row, TableRow, UnusableRow
from workers.data.settings import Columns, Source
from workers.data.tables import table_header
from workers.data.text_files import TextFile
from workers.inference.prompting import Prompting
from workers.inference.questions import as_row, fields_of, question_of
from workers.stage.errors import StageError

_STATUSES = {"blank": "empty", "empty_prompt": "empty", "repeated_header": "not_data", "total_row": "not_data"}


@dataclass(frozen=True)
class InputRow:
    place: str
    cells: Row
    """As the file has them."""
    problem: Problem | None = None
    status: str | None = None
    """Why it has no problem."""
    error: str | None = None


def read_rows(source: Source, prompting: Prompting, *, may_guess: bool) -> list[InputRow]:
    """With `may_guess`, a file's only column is the prompt, whatever its name."""
    try:
        records = [record for record in _records(source, prompting) if _is_a_row(record)]
    except StageError as error:
        raise StageError(_in_flags(str(error))) from None
    while records and _is_padding(records[-1].row):
        records.pop()
    if not records:
        raise StageError(f"{source.path} has no rows.")
    names = list(dict.fromkeys(name for _, row, _ in records if isinstance(row, dict) for name in row))
    rows = [_read(record, prompting) for record in records]
    if any(row.problem for row in rows) or not any(row.error for row in rows):
        return rows
    if may_guess and len(names) == 1 and prompting.prompts == [None]:
        print(f"Note: taking the only column, {names[0]}, as the prompt", flush=True)
        return read_rows(source, prompting.model_copy(update={"prompts": names}), may_guess=False)
    first, spec = next(row for row in rows if row.error), prompting.prompts[0]
    if first.status != "missing_column":
        raise StageError(f"no row can be read. {first.place}: {first.error}")
    has = f"{source.path} has the columns {', '.join(names)}"
    if spec is None:
        raise StageError(f"{has}. Say which make the prompt: --prompt COLUMN, or a template such as '{{a}} {{b}}'.")
    raise StageError(
        f"the prompt is {spec!r}, and {has}. Give the file the column {' and '.join(fields_of(spec, prompting))}, "
        "or write the same prompt with its own columns in --prompt."
    )


def _records(source: Source, prompting: Prompting) -> Iterator[Record]:
    wanted = {name for spec in prompting.prompts for name in header_names(Columns(prompt=spec))}
    files, _ = find_files(str(source.path))
    suffixes = set(map(format_of, files))
    if suffixes == {".txt"} and not source.delimiter:
        texts = [TextFile(path, source.encoding, quiet=True) for path in files]
        if not any(_holds_rows(text, wanted) for text in texts):
            for text in texts:
                for number, line in enumerate(text.lines(), 1):
                    yield Record(f"{text.path}, line {number}", _of_text(line.removesuffix("\n"), prompting))
            return
    is_prose = ".txt" not in suffixes and suffixes <= set(DOCUMENTS)
    for place, row, padded in read_files(source, wanted, not is_prose, lambda note: print(f"Note: {_in_flags(note)}")):
        yield Record(place, _of_text(row["text"], prompting) if is_prose and isinstance(row, dict) else row, padded)


def _holds_rows(text: TextFile, wanted: set[str]) -> bool:
    if isinstance(parsed(next(filter(str.strip, text.lines()), "")), dict):
        return True
    header = table_header(text, wanted, None)
    return bool(header and (wanted.intersection(header.names) or header.delimiter == "\t"))


def _of_text(text: str, prompting: Prompting) -> Row:
    return as_row(text, prompting) or {"text": text}


def _is_a_row(record: Record) -> bool:
    if not isinstance(fault := record.row, UnusableRow):
        return True
    if fault.broken:  # Its cells are unknown, so it could not be written out again.
        raise StageError(f"{record.place}: {fault}")
    if fault.reason == "above_header":
        print(f"Note: {record.place} is above the header, and is left out")
    return fault.typed is not None


def _is_padding(row: Row | UnusableRow) -> bool:
    """An empty line or an empty row of a sheet, with which files often end."""
    return isinstance(row, UnusableRow) and bool(row.typed and row.typed.titles and not row.typed.cells)


def _read(record: Record, prompting: Prompting) -> InputRow:
    place, row, padded = record
    typed = row.typed if isinstance(row, TableRow | UnusableRow) else None
    cells = _as_typed(typed) if typed else row
    assert isinstance(cells, dict)
    try:
        if isinstance(row, UnusableRow):
            raise row
        return InputRow(place, cells, question_of(row, prompting, padded=padded))
    except UnusableRow as fault:
        error = _in_flags(str(fault)) if fault.broken else None
        status = fault.reason if fault.reason == "missing_column" else "failed" if error else "empty"
        return InputRow(place, cells, None, _STATUSES.get(fault.reason, status), error)


def _as_typed(typed: AsTyped) -> Row:
    """A name that repeats gets a number, as in pandas. A column with no name and no cell is a trailing delimiter."""
    cells: Row = {}
    seen: Counter[str] = Counter()
    last = max((at for at, title in enumerate(typed.titles) if title.strip()), default=-1)
    for at, (title, cell) in enumerate(zip_longest(*typed, fillvalue="")):
        name = title
        while name in cells:
            seen[title] += 1
            name = f"{title}.{seen[title]}"
        if at <= last or cell:
            cells[name] = cell
    return cells


def _in_flags(message: str) -> str:
    """The readers' advice is worded for a sweep file."""
    message = re.sub(r"'task\.train=\{path: .*, encoding: (\w+)\}'", r"--encoding \1", message)
    message = message.replace("give the source 'sheet: NAME'", "add --sheet NAME")
    return message.replace("task.prompt=", "--prompt=").replace("task.prompt", "the prompt")
