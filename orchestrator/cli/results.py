"""`results`: the ranked table of one or more sweeps, for people or for scripts."""

import argparse
import contextlib
import csv
import json
import sqlite3
import sys
import unicodedata
from collections.abc import Sequence

from rich.measure import Measurement
from rich.table import Column, Table
from rich.text import Text

from orchestrator.cli.terminal import Terminal
from orchestrator.errors import printable
from orchestrator.formatting import (
    INCOMPLETE_WORDS,
    OUT_OF_DATE,
    dollars,
    duration,
    missing_words,
    short_number,
    spending_words,
    tie_words,
)
from orchestrator.records import Json
from orchestrator.store.database import ensure_database
from orchestrator.store.layout import Root
from orchestrator.store.leaderboard import Leaderboard, Row
from orchestrator.store.metrics import spread_of
from orchestrator.store.results import Results, average
from orchestrator.store.spending import DRY_RUN_BUDGETS, paid_by

_NESTED = ("params", "gates", "figures")
_FORMULA_STARTS = ("=", "+", "-", "@")
# Spreadsheets also split at these, which the csv module leaves unquoted.
_OTHER_SEPARATORS = frozenset(";\t\r")
_GATE_WORDS = {True: Text("passed", "green"), False: Text("FAILED", "bold red"), None: Text("")}
_UNLIMITED_WIDTH = 1 << 16


def results(arguments: argparse.Namespace) -> int:
    root = Root.at(arguments.root)
    found = Results.load(root, arguments.names, arguments.metric, arguments.goal)
    with contextlib.suppress(OSError, sqlite3.Error):  # A read-only root can still be looked at.
        ensure_database(root)
    sys.stderr.writelines(f"Warning: {text}\n" for text in found.damage)
    for manifest in found.manifests:  # Nobody may have seen the end of a detached launch.
        outdated = (text for text in manifest["notices"] if OUT_OF_DATE in text)
        sys.stderr.writelines(f"{manifest['sweep']}: {printable(text)}\n" for text in outdated)
    if len(boards := found.boards) > 1:
        measures = printable("; ".join(f"{', '.join(board.sweeps)} by {_measure(board)}" for board in boards))
        print(f"These sweeps measure different things, so they are ranked apart: {measures}.", file=sys.stderr)
    if arguments.format == "json":
        print(json.dumps(found.records(), indent=2))
    elif arguments.format == "csv":
        _print_csv(found.records())
    else:
        _print_tables(found, is_reranked=bool(arguments.goal))
    return 0


def _measure(board: Leaderboard) -> str:
    return f"{board.metric} ({board.goal})" if board.metric else "no metric"


def _print_csv(records: list[Json]) -> None:
    """`params`, `gates` and `figures` get a column for each name in them."""
    records = [record | {"trials": " ".join(record["trials"])} for record in records]
    nested = {name: dict.fromkeys(key for record in records for key in record[name]) for name in _NESTED}
    columns = [(name, key) for name in (records[0] if records else ()) for key in nested.get(name, [None])]
    header = [name if key is None else f"{name}.{key}" for name, key in columns]
    rows = [[record[name] if key is None else record[name].get(key) for name, key in columns] for record in records]
    minimal = csv.writer(sys.stdout, lineterminator="\n")
    all_quoted = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in (header, *rows):
        cells = list(map(_csv_cell, row))
        if sys.stdout.isatty():  # A file or a pipe gets the values as they are.
            cells = list(map(printable, cells))
        writer = minimal if _OTHER_SEPARATORS.isdisjoint("".join(cells)) else all_quoted
        writer.writerow(cells)


def _csv_cell(value: object) -> str:
    """A spreadsheet would run text that starts like a formula, and takes what follows an apostrophe as text."""
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    plain = unicodedata.normalize("NFKC", value)  # In East Asian locales the full-width signs start formulas too.
    return f"'{value}" if plain.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r")) else value


def _print_tables(found: Results, *, is_reranked: bool) -> None:
    terminal, manifests = Terminal(), found.manifests
    for board in found.boards:
        table = _table(board, found, name_trials=True)
        width = Measurement.get(terminal, terminal.options.update_width(_UNLIMITED_WIDTH), table).maximum
        if not terminal.is_terminal:  # One line a row, for grep.
            terminal.width = max(terminal.width, width)
        elif width > terminal.width and board.differing:  # An id only repeats the values.
            table = _table(board, found, name_trials=False)
        terminal.show(table)
        if not is_reranked and (tie := tie_words([row.place for row in board.rows])):
            terminal.line(tie)
        if board.averaged:
            terminal.line(f"Mean and standard deviation of the n completed trials, over {', '.join(board.averaged)}.")
        if any(row.missing and row.rank for row in board.rows):
            terminal.line(INCOMPLETE_WORDS)
        if is_reranked:
            terminal.line("Ranked anew for this table only: the sweep's best trial stays as it is.")
        elif found.asked and found.asked[0] != board.metric:
            terminal.line(f"To rank by {found.asked[0]}, add --goal max or --goal min.")
        terminal.line()
    terminal.line("A row counts its failed attempts, and its shared and reused stages in full.", "dim")
    terminal.line(f"Spent in all, with each attempt counted once: {spending_words(paid_by(manifests))}.")
    for manifest in manifests:
        if manifest["budget"] in DRY_RUN_BUDGETS:
            terminal.line(f"{manifest['sweep']} has budget {manifest['budget']}: it does not show how good a model is.")
        if caveat := manifest.get("caveat"):
            terminal.line(f"{manifest['sweep']}: {caveat}")


def _table(board: Leaderboard, found: Results, *, name_trials: bool) -> Table:
    rows = board.rows
    columns: list[tuple[str, Sequence[str | Text]]] = [("rank", [short_number(row.place) for row in rows])]
    if len(found.manifests) > 1:
        columns.append(("sweep", [row.sweep for row in rows]))
    if name_trials:
        columns.append(("trial", [r.trials[0] + (f" +{len(r.trials) - 1}" if r.trials[1:] else "") for r in rows]))
    columns += [(name, [_printable(row.values.get(name, "")) for row in rows]) for name in board.differing]
    if board.metric:
        columns.append((_measure(board), [short_number(row.metric) for row in rows]))
    if board.metric and board.averaged:
        columns += [("spread", [short_number(row.spread) for row in rows]), ("n", [str(row.n) for row in rows])]
    if added := [name for name in found.asked if name != board.metric]:
        values = [found.values(row) for row in rows]
        for name in added:
            columns.append((name, [_figure(own.get(name, []), row) for row, own in zip(rows, values, strict=True)]))
    columns += [(name, [_GATE_WORDS[row.gates[name]] for row in rows]) for name in board.gates]
    columns += [
        ("time", [duration(row.spending.seconds) + "+" * bool(row.spending.untimed) for row in rows]),
        ("GPU hours", [short_number(row.spending.gpu_hours) for row in rows]),
        ("cost", [dollars(row.spending.cost_usd) for row in rows]),
        *([("launch", [str(row.launch or "") for row in rows])] if board.spans_launches else []),
        ("state", [_state(row) for row in rows]),
    ]
    table = Table(*(Column(Text(printable(title)), overflow="fold") for title, _ in columns), box=None, pad_edge=False)
    for cells in zip(*(cells for _, cells in columns), strict=True):
        table.add_row(*cells)
    return table


def _figure(values: list[float], row: Row) -> str:
    if not values:
        return ""
    spread = spread_of([float(value) for value in values])
    mean = average(values)
    words = json.dumps(mean) if isinstance(mean, bool) else short_number(mean)
    words += f" ± {short_number(spread)}" if spread else ""
    return words + (f" (n={len(values)})" if len(values) < row.n else "")


def _state(row: Row) -> str:
    return "; ".join(filter(None, (row.state, missing_words(row.missing, row.size) if row.rank else "")))


def _printable(value: object) -> str:
    if isinstance(value, str) and value.isprintable():
        return value
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)
