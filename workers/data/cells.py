"""Reads the cells of one row by name, path or template, and remembers which were read."""

import ast
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from workers.data.records import Row, UnusableRow, plain_name
from workers.stage.errors import near_match

# Only `{name}` is a field, so a template may show JSON without doubling its braces. `{{name}}` is left as `{name}`.
FIELD = re.compile(r"\{\{([^{}]+)\}\}|\{([^{}]+)\}")
NAME = re.compile(r"\w[\w .-]*")
LONG_TEXT_WORDS, LONG_TEXT_CHARACTERS = 6, 100
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Cells:
    def __init__(self, row: Row, padded: bool = False, keeps_markup: bool = False) -> None:
        self.row = row
        self.keeps_markup = keeps_markup
        self.padded = padded
        self.names = _plain_names(tuple(row))
        self.info = dict(row)
        """What rewards get: the row, less any cell that the problem holds whole."""
        self.taken: dict[str, str] = {}
        """Where each part of the problem came from."""
        self.used: set[str] = set()
        self.notes: set[str] = set()
        """What the user should know of this row. Each continues the words 'N rows'."""
        self._unread: dict[str, set[int]] = {}

    def find(self, *names: str) -> str | None:
        """The first of these columns that the row has, as the row spells it."""
        return next((self.names[name] for name in names if name in self.names), None)

    def named_by(self, spec: str | None) -> str | None:
        return None if spec is None else self.find(plain_name(spec))

    def peek(self, column: str | None) -> Any:
        return None if column is None else self.row[column]

    def take(self, column: str | None) -> Any:
        if column is not None:
            self.used.add(column)
        return self.peek(column)

    def unused(self) -> list[str]:
        return [name for name, cell in self.row.items() if name not in self.used and not is_empty(cell)]

    def lists_read_in_part(self) -> list[str]:
        return [path for path, unread in self._unread.items() if unread]

    def value(self, spec: str, setting: str) -> Any:
        """`spec` is a column, a path into one, or a template over those."""
        if "{" not in spec or plain_name(spec) in self.names:
            return self._at(spec, setting)
        found = [match for match in FIELD.finditer(spec) if self._is_field(match[1] or match[2])]
        if not found:
            raise UnusableRow("missing_column", f"{setting} is neither a column nor a template with a {{column}} in it")
        filled = {m[0]: f"{{{m[1]}}}" if m[1] else text_of(self._at(m[2], setting)) for m in found}
        fields = [filled[match[0]] for match in found if match[2]]
        if fields and not any(fields):
            return None
        return FIELD.sub(lambda match: filled.get(match[0], match[0]), spec)

    def _at(self, path: str, setting: str) -> Any:
        if (column := path if path in self.row else self.named_by(path)) is not None:
            return self.take(column)
        outer, dot, inner = path.rpartition(".")
        if not dot or plain_name(path.partition(".")[0]) not in self.names:
            dotted = re.sub(r"\[(-?\d+)\]", r".\1", path)
            hint = f". Write it as {dotted}" if dotted != path else near_match(path, self.row) or "."
            cause = f"{setting} names the column {path!r}, but the columns are {', '.join(self.row)}{hint}"
            raise UnusableRow("missing_column", cause)
        whole = parsed(self._at(outer, setting))
        if whole is None or whole in ("", []):
            return None
        if isinstance(whole, dict):
            if inner in whole:
                return whole[inner]
            fault = f"has the fields {', '.join(whole) or '(none)'}"
        elif not isinstance(whole, list):
            fault = "is not an object or a list"
        elif not re.fullmatch(r"-?\d+", inner):
            fault = f"is a list. Say which item: {outer}.0.{inner}"
        elif -len(whole) <= int(inner) < len(whole):
            self._unread.setdefault(outer, set(range(len(whole)))).discard(int(inner) % len(whole))
            return whole[int(inner)]
        else:
            fault = f"has {len(whole)} item(s), counted from 0"
        raise UnusableRow("missing_column", f"{setting} names {path!r}, but {outer} {fault}")

    def _is_field(self, text: str) -> bool:
        """`{choices[0]}` counts, so that it is refused as no column and not sent to the model as it stands."""
        return bool(NAME.fullmatch(text) or self.named_by(text) or self.named_by(text.partition("[")[0]))


def columns_in(*specs: str) -> set[str]:
    """The plain names of the columns that names, paths and templates may read."""
    names = {plain_name(name) for spec in specs for name in (spec, *(field for _, field in FIELD.findall(spec)))}
    return (names | {name.partition(".")[0] for name in names}) - {""}


@lru_cache(maxsize=256)
def _plain_names(columns: tuple[str, ...]) -> dict[str, str]:
    return {plain_name(name): name for name in reversed(columns)}


def parsed(cell: Any) -> Any:
    """A table can hold a list or an object only as text: JSON, or Python's own spelling, as pandas saves it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return _storable(json.loads(cell, strict=False))
        if re.match(r"[\[\s]*\{\s*['\"]", cell):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return _storable(ast.literal_eval(cell.strip()))
            # NumPy, and so `datasets.to_csv`, puts line ends between items in place of commas.
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return _storable(ast.literal_eval(re.sub(r"\}\r?\n *\{(?=['\"])", "}, {", cell.strip())))
    return cell


def _storable(value: Any) -> Any:
    """Raises for a set, or for half of a character."""
    json.dumps(value, ensure_ascii=False).encode()
    return value


def text_of(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip()
    if isinstance(value, float):
        return str(value)
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def required(value: Any, reason: str) -> str:
    if not (text := text_of(value)):
        raise UnusableRow(reason)
    return text


def truth_of(value: Any) -> bool | None:
    """True, false, 1 or 0, however a file spells it."""
    return _TRUTHS.get(str(value).strip().casefold())


def is_empty(cell: Any) -> bool:
    return cell is None or cell in ("", [], {}, "[]")


def is_long_text(cell: Any) -> bool:
    if isinstance(cell, list | dict):
        return any(map(is_long_text, cell.values() if isinstance(cell, dict) else cell))
    if not isinstance(cell, str):
        return False
    # Chinese and Japanese put no spaces between words.
    enough = LONG_TEXT_CHARACTERS if cell.isascii() else LONG_TEXT_CHARACTERS // 5
    return len(cell) >= enough or len(cell.split()) >= LONG_TEXT_WORDS
