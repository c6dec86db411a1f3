"""JSON lines, a JSON list of rows, or an object that holds such a list or columns. The content decides which."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, Self

from workers.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, AsTyped, Record, Row, UnusableRow, plain_name
from workers.data.text_files import BLOCK, TextFile
from workers.stage.errors import StageError

START_OF_ROW = re.compile(r"[^\s,\ufeff]")
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class _VerbatimFloat(float):
    """A number that remembers its spelling, so that the answer 1.50 does not become 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __str__(self) -> str:
        return self.spelling


def _unique_keys(pairs: list[tuple[str, Any]]) -> Row:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for name, value in pairs:
            if fields[name] != value:
                raise ValueError(f"the key {name!r} has two values")
    return fields


DECODER = json.JSONDecoder(parse_float=_VerbatimFloat, object_pairs_hook=_unique_keys, strict=False)


def read_json(file: TextFile, wanted: set[str], named_as_lines: bool) -> Iterator[Record]:
    with file.open() as text:
        first = text.read(BLOCK).lstrip("\ufeff \t\n").partition("\n")[0].rstrip()
    spans_lines = first.startswith("[") or first == "{" or not (named_as_lines or first.endswith("}"))
    read = _values if spans_lines else _lines
    # Only a lone object holds the rows. Where there are several, each is a row, whatever lists it has.
    alone = len(list(islice((value for _, value in read(file) if isinstance(value, dict)), 2))) == 1
    for place, value in read(file):
        rows = None
        if alone and isinstance(value, dict):
            rows = _wrapped_rows(value, wanted) or (None if named_as_lines else _rows_of_columns(value))
        if rows is not None:
            yield from (_record(f"{place}, item {number}", row) for number, row in enumerate(rows, 1))
        else:
            yield _record(place, value)


def _record(place: str, value: Any) -> Record:
    if isinstance(value, dict | UnusableRow):
        return Record(place, value if value != {} else UnusableRow("blank", typed=AsTyped([], [])))
    return Record(place, UnusableRow("bad_json", f"a row is a JSON object, not {json.dumps(value)[:60]}"))


def _wrapped_rows(value: Row, wanted: set[str]) -> list[Any] | None:
    """The list in `{"data": [...]}`."""
    if any(plain_name(name) in wanted for name in value):
        return None
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    lists = [rows for rows in lists if any(plain_name(name) in wanted for name in rows[0])]
    return lists[0] if len(lists) == 1 else None


def _rows_of_columns(value: Row) -> list[Any] | None:
    """`{"text": ["a", "b"], ...}`, or `{"text": {"0": "a", "1": "b"}, ...}` as pandas writes by default."""
    columns = list(value.values())
    if columns and all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        if columns[0] and all(map(str.isdigit, columns[0])):
            return [{name: column[key] for name, column in value.items()} for key in columns[0]]
    elif columns and all(isinstance(c, list) and c and len(c) == len(columns[0]) for c in columns):
        is_chat = any(isinstance(column[0], dict) for column in columns)
        return None if is_chat else [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


def _lines(file: TextFile) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file.lines(), 1):
        text = line.strip().removesuffix(",")
        try:
            value = _checked(DECODER.decode(text), text) if text else UnusableRow("blank")
        except (ValueError, RecursionError) as error:
            value = UnusableRow("bad_json", _cause(error))
        yield f"{file.path}, line {number}", value


def _values(file: TextFile) -> Iterator[tuple[str, Any]]:
    """The items of a list, or one value after another. The decoder sees a block at a time, never a large file whole.

    A streaming parser such as ijson would refuse NaN, respell numbers and give no line numbers.
    """
    text, at, line, in_list = "", 0, 1, False
    with file.open() as stream:
        while True:
            start = found.start() if (found := START_OF_ROW.search(text, at)) else len(text)
            line, at = line + text.count("\n", at, start), start
            if text.startswith("]" if in_list else "[", at):
                in_list, at = not in_list, at + 1
                continue
            try:
                value, at = DECODER.raw_decode(text, start)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated string") or error.pos > len(text) - 16
                if is_cut and len(text) - start > MAX_ROW_CHARACTERS:
                    hint = "If it holds many rows, save them as a list or as JSON lines"
                    raise StageError(f"{file.path}, line {line}: {TOO_LARGE}. {hint}") from None
                if is_cut and (block := stream.read(BLOCK)):
                    text, at = text[start:] + block, 0
                    continue
                if not found:
                    break
                line += text.count("\n", start, error.pos)
                raise StageError(f"{file.path}, line {line}: {_cause(error)}") from None
            except (ValueError, RecursionError) as error:
                raise StageError(f"{file.path}, line {line}: {_cause(error)}") from None
            yield f"{file.path}, line {line}", _checked(value, text[start:at])
            line += text.count("\n", start, at)
    if in_list:
        raise StageError(f"{file.path}, line {line}: the list is never closed. Is the file cut short?")


def _checked(value: Any, text: str) -> Any:
    """The value, unless it has a lone surrogate, which could not be written as UTF-8."""
    if SURROGATE_ESCAPE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return UnusableRow("bad_json", "a \\u escape is half of a character, as when text is cut inside an emoji")
    return value


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at {error.doc[error.pos : error.pos + 30]!r}"
    return "the row is nested too deeply" if isinstance(error, RecursionError) else str(error)
