"""Excel workbooks. A cell is the text that the sheet shows, except that dates and times are in ISO form."""

import datetime
import re
import warnings
from collections.abc import Callable, Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import cache, partial
from pathlib import Path
from typing import Any

from workers.data.records import AsTyped, Record, TableRow, UnusableRow
from workers.data.tables import HEADER_WITHIN_LINES, Header, check_names, choose_header, names_in
from workers.stage.errors import StageError, near_match

# Such as 00000, #,##0.00, 0.0% and "$"#,##0. Any other format shows the number in full.
NUMBER_FORMAT = re.compile(r'((?:"[^"]*"|[^#0?".,])*)([#,]*0[0,]*)(?:\.(0*)(#*))?((?:"[^"]*"|[^#0?"Ee/,])*)')
TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)


def read_workbook(path: Path, wanted: set[str], sheet: str | None, say: Callable[[str], None]) -> Iterator[Record]:
    """The named sheet, or else every visible one that has the columns."""
    book = _load(path, values=True)
    sheets = {page.title: page for page in book.worksheets}
    if sheet is not None and sheet not in sheets:
        raise StageError(f"{path} has no sheet {sheet!r}, but {', '.join(sheets)}{near_match(sheet, sheets)}")
    visible = [sheet] if sheet else [title for title, page in sheets.items() if page.sheet_state == "visible"]
    headers = {title: header for title in visible if (header := _header(sheets[title], wanted))}
    fit = {title: len(wanted.intersection(header.names)) for title, header in headers.items()}
    # With no sheet that fits, the first one's rows say which columns are missing.
    enough = min(2, max(fit.values(), default=0))
    read = [title for title in headers if fit[title] >= enough][: None if enough else 1]
    others = [title for title, page in sheets.items() if title not in read and any(map(any, page.values))]
    if sheet is None and (others or len(read) > 1):
        left = f"; left out, as hidden or without the columns: {', '.join(others)}" if others else ""
        say(f"{path}: sheets read: {', '.join(read) or 'none'}{left}. To choose one, give the source 'sheet: NAME'")
    formulas = cache(partial(_load, path, values=False))
    for title in read:
        where = f"{path}, sheet {title}" if len(sheets) > 1 else str(path)
        check_names(headers[title], wanted, f"{where}, row {headers[title].line}")
        yield from _records(sheets[title], headers[title], wanted, formulas, where, say)


def _load(path: Path, values: bool) -> Any:
    """Whole, because the streaming reader knows neither merged cells nor hidden rows."""
    import openpyxl

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of charts and styles that it skips
        try:
            return openpyxl.load_workbook(file, data_only=values, keep_links=False)
        except Exception as error:  # zip, XML and its own checks share no base class
            raise StageError(
                f"{path} is not a readable Excel workbook ({error}). Save it again as .xlsx with no password, or as CSV"
            ) from None


def _header(page: Any, wanted: set[str]) -> Header | None:
    rows = page.iter_rows(max_row=min(page.max_row, HEADER_WITHIN_LINES))
    candidates = [Header(line, "", names) for line, row in enumerate(rows, 1) if (names := names_in(map(shown, row)))]
    return choose_header(candidates, wanted)


def _records(
    page: Any, header: Header, wanted: set[str], formulas: Callable[[], Any], where: str, say: Callable[[str], None]
) -> Iterator[Record]:
    # A cell that is merged downwards belongs to each of its rows.
    merged = {
        (line, area.min_col): page.cell(area.min_row, area.min_col)
        for area in page.merged_cells.ranges
        for line in range(area.min_row, area.max_row + 1)
        if area.min_row > header.line
    }
    names, unnamed, hidden = header.names, set(), 0
    titles = [shown(cell) for cell in page[header.line]]
    for line, row in enumerate(page.iter_rows(), 1):
        place, cells = f"{where}, row {line}", [merged.get((line, cell.column), cell) for cell in row]
        texts = [shown(cell) for cell in cells]
        typed = AsTyped(titles, texts if any(texts) else [])
        if line < header.line:
            yield Record(place, UnusableRow("above_header" if any(texts) else "blank"))
        elif line == header.line:
            continue
        elif fault := next(filter(None, (_fault(c, formulas) for n, c in zip(names, cells) if n in wanted)), None):  # noqa: B905
            yield Record(place, UnusableRow("bad_cell", fault))
        elif not any(texts):
            yield Record(place, UnusableRow("blank", typed=typed))
        elif names_in(texts) == names:
            yield Record(place, UnusableRow("repeated_header", typed=typed))
        elif line == page.max_row and _is_total(cells):
            yield Record(place, UnusableRow("total_row", typed=typed))
        else:
            hidden += line in page.row_dimensions and bool(page.row_dimensions[line].hidden)
            unnamed |= {
                cells[at].column_letter for at, text in enumerate(texts) if text and not any(names[at : at + 1])
            }
            yield Record(place, TableRow(names, texts, typed))
    if unnamed:
        say(f"{where}: columns left out, as they have no name in row {header.line}: {', '.join(sorted(unnamed))}")
    if hidden:
        say(f"{where}: {hidden:,} rows are hidden or filtered out in the sheet, and are read all the same")


def _fault(cell: Any, formulas: Callable[[], Any]) -> str | None:
    if cell.data_type == "e":
        return f"the cell {cell.coordinate} shows the error {cell.value}"
    # A formula whose value is empty text has the type 'str'.
    if cell.value is None and cell.data_type == "n" and formulas()[cell.parent.title][cell.coordinate].data_type == "f":
        return f"the formula in {cell.coordinate} was never calculated. Open the file in a spreadsheet and save it"
    return None


def _is_total(cells: list[Any]) -> bool:
    label, *figures = (cell.value for cell in cells if cell.value is not None)
    return bool(TOTAL.fullmatch(str(label).strip()) and figures and all(isinstance(n, int | float) for n in figures))


def shown(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value)).strip()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    form = re.sub(r'"[^"]*"|\[\$[^\]]*\]|\\.', "", cell.number_format).casefold()
    precision = "seconds" if "s" in form else "minutes"
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * ("s" in form)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ", precision) if "h" in form else value.date().isoformat()
    return value.isoformat(precision) if isinstance(value, datetime.time) else str(value)


def _number(value: float, form: str) -> str:
    number = Decimal(f"{value:.15g}" if isinstance(value, float) else value)  # Excel's own precision
    form = re.sub(r"\[\$([^\]-]*)[^\]]*\]", r'"\1"', form.partition(";")[0])  # a currency and its locale
    if not (match := NUMBER_FORMAT.fullmatch(re.sub(r"\[[^\]]*\]|[_*].", "", form))) or match[2].endswith(","):
        return f"{number:f}"
    before, whole, fixed, optional, after = match.groups("")
    number *= 100 if "%" in re.sub(r'"[^"]*"|\\.', "", before + after) else 1
    number = number.quantize(Decimal(1).scaleb(-len(fixed + optional)), ROUND_HALF_UP, Context(prec=400))
    digits, _, decimals = f"{abs(number):{',' * (',' in whole)}f}".partition(".")
    decimals = decimals[: len(fixed)] + decimals[len(fixed) :].rstrip("0")
    text = before + digits.zfill(whole.count("0")) + f".{decimals}" * bool(decimals) + after
    return "-" * (number < 0) + re.sub(r'["\\]', "", text).strip()
