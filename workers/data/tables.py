"""CSV and TSV files. Every cell stays the text that was typed."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, tee
from typing import Literal

from workers.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, AsTyped, Record, TableRow, UnusableRow, plain_name
from workers.data.text_files import TextFile
from workers.stage.errors import StageError

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 100
QUOTING = 'A cell that holds a delimiter, a line end or a quote goes in quotes, and its own quotes are doubled ("")'


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    """Empty for a column with no name."""


def read_table(file: TextFile, wanted: set[str], delimiter: str | None, usual: str) -> Iterator[Record]:
    """`wanted` are names that the header may hold. `usual` is the delimiter that the file's name suggests."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = list(islice(file.lines(), HEADER_WITHIN_LINES))
    header = _find_header(head, wanted, delimiter or usual + DELIMITERS)
    if header is None:
        return
    check_names(header, wanted, f"{file.path}, line {header.line}")
    for line, text in enumerate(islice(file.lines(), header.line - 1), 1):
        yield Record(
            f"{file.path}, line {line}", UnusableRow("above_header" if text.strip(f"{DELIMITERS} \n") else "blank")
        )

    names, width = header.names, len(header.names)
    needed = max((index + 1 for index, name in enumerate(names) if name in wanted), default=0)
    # Some programs end every row with a delimiter. One row alone with an empty cell too many has been shifted.
    widths = [len(_first_row([text], header.delimiter)) for text in head[header.line - 1 :] if text.strip()]
    most = max(width, widths[0], Counter(widths[1:] or widths).most_common(1)[0][0])
    titles = _first_row(head[header.line - 1 : header.line + 3], header.delimiter)
    # Only where the header has none are spaces after a delimiter part of the cell.
    is_spaced = f"{header.delimiter} " in head[header.line - 1]
    for line, given in _rows(file, header, header.delimiter != "\t" or _is_quoted(file, header), not is_spaced):
        place, cells, typed = f"{file.path}, line {line}", [cell.strip() for cell in given], AsTyped(titles, given)
        if not any(cells):
            # An empty line is a row only of a table with one column.
            yield Record(place, UnusableRow("blank", typed=typed if len(given) > 1 or width == 1 else None))
        elif not needed <= len(cells) <= most or any(cells[width:]):
            cause = f"the row has {len(cells)} cell(s), but the header on line {header.line} has {width}. {QUOTING}"
            yield Record(place, UnusableRow("wrong_cell_count", cause))
        elif len(cells[0]) < 200 and cells[0][:1].casefold() == names[0][:1] and names_in(cells) == names:
            yield Record(place, UnusableRow("repeated_header", typed=typed))
        else:
            cells += [""] * (width - len(cells))
            yield Record(place, TableRow(names, cells, typed))


def table_header(file: TextFile, wanted: set[str], delimiter: str | None) -> Header | None:
    """The header of a file that may be a table or prose. None for prose."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = list(islice(file.lines(), HEADER_WITHIN_LINES))
    if (header := _find_header(head, wanted, delimiter or "\t" + DELIMITERS)) is None:
        return None
    known, is_first = len(wanted.intersection(header.names)), not "".join(head[: header.line - 1]).strip()
    rows = [row for row in csv.reader(head[header.line :], delimiter=header.delimiter) if any(row)]
    width = len(_first_row(head[header.line - 1 :], header.delimiter))
    alike = sum(len(row) in (width, len(header.names)) for row in rows)
    is_regular = len(header.names) > 1 and alike > 0.8 * len(rows)
    # Lines of prose may all have one comma, but they are no column names.
    are_names = all(re.fullmatch(r"[^\W_]*(_[^\W_]+){0,2}", name) for name in header.names) and is_first
    is_table = is_regular and (known or are_names or (header.delimiter == "\t" and header.names[0]))
    # In prose, a heading such as 'Problem' starts with a capital.
    is_lone_name = known == len(header.names) and head[header.line - 1].islower() and header.line < 10
    return header if is_table or known > 1 or (known and are_names) or is_lone_name else None


def check_names(header: Header, wanted: set[str], place: str) -> None:
    for name, count in Counter(header.names).items():
        if count > 1 and name in wanted:
            raise StageError(f"{place}: {count} columns are named {name}. Rename all but one")


def _find_header(head: list[str], wanted: set[str], delimiters: str) -> Header | None:
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):  # Excel's own note
        delimiters = declared[1]
    candidates = [
        Header(line, delimiter, names)
        for delimiter in dict.fromkeys(delimiters)
        for line, text in enumerate(head, 1)
        if len(text) < 100_000 and any(names := names_in(_first_row(head[line - 1 : line + 3], delimiter)))
    ]
    return choose_header(candidates, wanted)


def choose_header(candidates: list[Header], wanted: set[str]) -> Header | None:
    """The first line that holds the most wanted names. If none holds any, the first of the commonest width."""
    if not candidates:
        return None
    best = max(candidates, key=lambda header: (len(wanted.intersection(header.names)), -header.line))
    # One name alone, below rows of the same shape, is a cell that happens to say "question" or "text".
    alike = {h.line for h in candidates if h.delimiter == best.delimiter and len(h.names) == len(best.names) > 1}
    enough = 2 if {best.line - 1, best.line - 2} <= alike else 1
    if len(wanted.intersection(best.names)) >= enough:
        return best
    shapes = Counter((header.delimiter, len(header.names)) for header in candidates if len(header.names) > 1)
    return max(candidates, key=lambda header: shapes[header.delimiter, len(header.names)])


def _first_row(lines: list[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def names_in(cells: Iterable[str]) -> list[str]:
    names = [plain_name(cell[:200]) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _is_quoted(file: TextFile, header: Header) -> bool:
    """Spreadsheets quote the cells of a TSV file. Most scripts do not, and then a quote is an ordinary character."""
    try:
        rows = csv.reader(islice(file.lines(), header.line - 1, None), delimiter="\t", strict=True)
        spanning = sum("\t" in cell and "\n" in cell for row in rows for cell in row)
        # Where every line is a whole row, such a cell is a quotation that runs over several rows.
        lines = islice(file.lines(), header.line - 1, None)
        quoted = not spanning or len({line.count("\t") for line in lines if line.strip()}) > 1
    except csv.Error:
        quoted = False
    if not quoted:
        print(f"{file.path}: its quotes do not enclose whole cells, so they are read as ordinary characters")
    return quoted


def _rows(file: TextFile, header: Header, quoted: bool, keeps_spaces: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, each with the line on which it starts."""
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    lines, again = tee(islice(file.lines(), header.line - 1, None))
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        quoting=quoting,
        skipinitialspace=True,
        strict=True,  # or a stray quote would swallow the rows after it
    )
    line = header.line
    try:
        for cells in reader:
            own = list(islice(again, header.line + reader.line_num - line))
            if keeps_spaces and any(text.startswith(" ") or f"{header.delimiter} " in text for text in own):
                spaced = next(csv.reader(own, delimiter=header.delimiter, quoting=quoting), [])
                # After a space, a quote would be read as an ordinary character.
                cells = spaced if list(map(str.strip, spaced)) == list(map(str.strip, cells)) else cells
            if line > header.line:
                yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        cause = (
            f"{TOO_LARGE}, or a quote is never closed"
            if "limit" in str(error)
            else "a quote is out of place or never closed"
        )
        raise StageError(f"{file.path}, line {line}: {cause} ({error}). {QUOTING}") from None
