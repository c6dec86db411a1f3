"""Writes labelled rows in the format that the file's name asks for. Input cells are written as they came."""

import base64
import csv
import io
import json
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from workers.data.records import Row
from workers.stage.errors import StageError
from workers.stage.files import replacing_bytes

FORMATS = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
_SIGNED_NUMBER = re.compile(r"[-+]?(\d[\d,]*\.?\d*|\.\d+)([eE][-+]?\d+)?%?", re.ASCII)
# Other locales' spreadsheets split a line at these, and would find a formula after one.
_OTHER_SEPARATORS = re.compile(r"[,;\t\r]")
_MOST_IN_A_CELL, _MOST_IN_A_SHEET = 32_767, 1_048_575


def write_rows(path: Path, rows: Sequence[Row], added: Sequence[str], original: Path | None = None) -> None:
    """`added` are the columns that the model filled. `original` is a Parquet file whose types the rest keep."""
    columns = [*dict.fromkeys(name for row in rows for name in row if name not in added), *added]
    kind = path.suffix.lower()
    with replacing_bytes(path) as file:
        if kind == ".parquet":
            _write_parquet(file, rows, columns, added, original)
        elif kind == ".xlsx":
            _write_workbook(file, rows, columns)
        elif kind in (".csv", ".tsv"):
            _write_table(file, rows, columns, added, "," if kind == ".csv" else "\t")
        elif kind == ".json":
            file.write(("[\n" + ",\n".join(map(_json, rows)) + "\n]\n").encode())
        else:
            file.writelines(f"{_json(row)}\n".encode() for row in rows)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=_text)


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return "" if value is None else _json(value) if isinstance(value, dict | list | tuple | bool) else str(value)


def _is_formula(text: str) -> bool:
    plain = unicodedata.normalize("NFKC", text).strip()  # In East Asian locales the full-width signs start one too.
    return plain.startswith(("=", "+", "-", "@")) and not _SIGNED_NUMBER.fullmatch(plain)


def _write_table(
    file: BinaryIO, rows: Sequence[Row], columns: list[str], added: Collection[str], delimiter: str
) -> None:
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    minimal = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    all_quoted = csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL)
    minimal.writerow(columns)
    guarded = unguarded = 0
    for row in rows:
        cells = {name: _text(row.get(name)) for name in columns}
        formulas = [name for name, cell in cells.items() if _is_formula(cell)]
        cells |= (escaped := {name: f"'{cells[name]}" for name in formulas if name in added})
        guarded, unguarded = guarded + len(escaped), unguarded + len(formulas) - len(escaped)
        needs_quotes = any(_OTHER_SEPARATORS.search(cells[name]) for name in added) or "\r" in "".join(cells.values())
        (all_quoted if needs_quotes else minimal).writerow(cells.values())
    text.detach()
    if guarded:
        print(f"Note: {guarded:,} replies start like a formula, and got a ' in front. The other formats add none")
    if unguarded:
        print(f"Note: {unguarded:,} of your own cells start like a formula, and are unchanged. In .xlsx they are text")


def _write_parquet(
    file: BinaryIO, rows: Sequence[Row], columns: list[str], added: Collection[str], original: Path | None
) -> None:
    import pyarrow
    import pyarrow.parquet

    def column(name: str) -> Any:
        values = [row.get(name) for row in rows]
        if name not in added:
            try:
                array = pyarrow.array(values)
                pyarrow.parquet.write_table(pyarrow.table({name: array.slice(0, 0)}), io.BytesIO())
            except (pyarrow.ArrowException, OverflowError):
                print(f"Note: Parquet has no one type for the values of {name}, so they are written as text")
            else:
                return array
        return pyarrow.array([None if value is None else _text(value) for value in values], pyarrow.string())

    if original:
        table = pyarrow.parquet.ParquetFile(original).read()
        for name in added:
            table = table.append_column(name, column(name))
    else:
        table = pyarrow.table({name: column(name) for name in columns})
    pyarrow.parquet.write_table(table, file)


def _write_workbook(file: BinaryIO, rows: Sequence[Row], columns: list[str]) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    lines: list[Sequence[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    if len(rows) > _MOST_IN_A_SHEET or any(len(_text(value)) > _MOST_IN_A_CELL for line in lines for value in line):
        raise StageError(
            f"a sheet holds {_MOST_IN_A_SHEET:,} rows and a cell {_MOST_IN_A_CELL:,} characters, which is too little. "
            "Run it again with another suffix on --output: the replies are kept."
        )
    book = openpyxl.Workbook()
    sheet = book.worksheets[0]
    for line, values in enumerate(lines, 1):
        for place, value in enumerate(values, 1):
            if isinstance(value, int | float) and abs(value) < 1e15:  # Excel keeps 15 digits.
                sheet.cell(line, place, value)
            elif text := ILLEGAL_CHARACTERS_RE.sub(lambda found: f"_x{ord(found[0]):04X}_", _text(value)):
                sheet.cell(line, place, text).data_type = "s"  # Or text that starts with = would be a formula.
    book.save(file)
