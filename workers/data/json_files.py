"""JSON lines, a JSON list of rows, or an object that holds such a list or columns. The content decides which."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, Self, TextIO

from workers.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, Record, Unusable, plain_name
from workers.data.text_files import BLOCK, TextFile
from workers.stage.errors import StageError

BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class _AsTyped(float):
    """A number that remembers its spelling, so that the answer 1.50 does not become 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __str__(self) -> str:
        return self.spelling


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for name, value in pairs:
            if fields[name] != value:
                raise ValueError(f"the key {name!r} has two values")
    return fields


DECODER = json.JSONDecoder(parse_float=_AsTyped, object_pairs_hook=_without_repeats, strict=False)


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
    if isinstance(value, dict | Unusable):
        return Record(place, value if value != {} else Unusable("blank"))
    return Record(place, Unusable("bad_json", f"a row is a JSON object, not {json.dumps(value)[:60]}"))


def _wrapped_rows(value: dict[str, Any], wanted: set[str]) -> list[Any] | None:
    """The list in `{"data": [...]}`."""
    if any(plain_name(name) in wanted for name in value):
        return None
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    lists = [rows for rows in lists if any(plain_name(name) in wanted for name in rows[0])]
    return lists[0] if len(lists) == 1 else None


def _rows_of_columns(value: dict[str, Any]) -> list[Any] | None:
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
            value = _checked(DECODER.decode(text), text) if text else Unusable("blank")
        except (ValueError, RecursionError) as error:
            value = Unusable("bad_json", _cause(error))
        yield f"{file.path}, line {number}", value


def _values(file: TextFile) -> Iterator[tuple[str, Any]]:
    """Hands the decoder one row at a time, so that a large file is never in memory whole."""
    with file.open() as text:
        window, in_list = _Window(text), False
        while character := window.next_character():
            place = f"{file.path}, line {window.line}"
            if character == ("]" if in_list else "["):
                in_list = not in_list
                window.advance(window.at + 1)
                continue
            try:
                yield place, window.next_value()
            except json.JSONDecodeError as error:
                line = window.line + window.text.count("\n", window.at, error.pos)
                raise StageError(f"{file.path}, line {line}: {_cause(error)}") from None
            except (ValueError, RecursionError) as error:
                if isinstance(error, UnicodeError):
                    raise
                raise StageError(f"{place}: {_cause(error)}") from None
        if in_list:
            raise StageError(f"{file.path}, line {window.line}: the list is never closed. Is the file cut short?")


class _Window:
    def __init__(self, file: TextIO) -> None:
        self._file, self.text, self.at, self.line = file, "", 0, 1

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def next_character(self) -> str:
        while True:
            gap = BETWEEN_ROWS.match(self.text, self.at)
            self.advance(gap.end() if gap else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def next_value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                at_the_edge = error.msg.startswith("Unterminated string") or error.pos > len(self.text) - 16
                if at_the_edge and len(self.text) - self.at > MAX_ROW_CHARACTERS:
                    raise ValueError(
                        f"{TOO_LARGE}. If it holds many rows, save them as a list or as JSON lines"
                    ) from None
                if not (at_the_edge and self._read_more()):
                    raise
        value = _checked(value, self.text[self.at : end])
        self.advance(end)
        return value

    def _read_more(self) -> bool:
        if block := self._file.read(BLOCK):
            self.text, self.at = self.text[self.at :] + block, 0
        return bool(block)


def _checked(value: Any, text: str) -> Any:
    if SURROGATE_ESCAPE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return Unusable("bad_json", "a \\u escape is half of a character, as when text is cut inside an emoji")
    return value


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at {error.doc[error.pos : error.pos + 30]!r}"
    return "the row is nested too deeply" if isinstance(error, RecursionError) else str(error)
