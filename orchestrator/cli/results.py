"""`results`: the ranked table of one or more sweeps, for people or for scripts."""

import argparse
import csv
import json
import sys
import unicodedata
from collections.abc import Sequence

from rich.measure import Measurement
from rich.table import Column, Table
from rich.text import Text

from orchestrator.cli.terminal import Terminal
from orchestrator.errors import UsageError, printable
from orchestrator.formatting import (
    INCOMPLETE_WORDS,
    dollars,
    duration,
    finite,
    missing_words,
    short_number,
    spending_words,
    tie_words,
)
from orchestrator.records import Json, Manifest
from orchestrator.store.history import History
from orchestrator.store.layout import Root
from orchestrator.store.manifest import current_manifest
from orchestrator.store.ranking import Leaderboard, Row, leaderboards
from orchestrator.store.spending import DRY_RUN_BUDGETS, paid_by
from orchestrator.store.whole_sweep import whole_sweep

_FORMULA_STARTS = ("=", "+", "-", "@")
# Spreadsheets also split at these, which the csv module leaves unquoted.
_OTHER_SEPARATORS = frozenset(";\t\r")
_GATE_WORDS = {True: Text("passed", "green"), False: Text("FAILED", "bold red"), None: Text("")}
_UNLIMITED_WIDTH = 1 << 16


def results(arguments: argparse.Namespace) -> int:
    root = Root.at(arguments.root)
    sweeps = [root.launched_sweep(name) for name in arguments.names] or root.sweeps()
    if not sweeps and (archives := root.read_archives()):
        bundle = root.folder / archives[-1]["bundle"]
        raise UsageError(f"The sweeps of {root.folder} were archived. Open the last with --root {bundle}")
    if not sweeps:
        raise UsageError(f"No sweep has been launched in {root.folder}. Is --root right?")
    manifests, overrides = [], {}
    for sweep in dict.fromkeys(sweeps):
        history = History.load(root, sweep.name)
        header, manifest = history.segments[-1].header, whole_sweep(current_manifest(root, sweep))
        sys.stderr.writelines(f"Warning: {text}\n" for text in history.damage)
        manifest["average_over"] = header["average_over"]  # An earlier release's manifest lacks it.
        manifests.append(manifest)
        overrides[manifest["sweep"]] = header["recipe"]["overrides"]
    boards = leaderboards(manifests, overrides)
    if len(boards) > 1:
        measures = printable("; ".join(f"{', '.join(board.sweeps)} by {_measure(board)}" for board in boards))
        print(f"These sweeps measure different things, so they are ranked apart: {measures}.", file=sys.stderr)
    records = [_record(board, row) for board in boards for row in board.rows]
    if arguments.format == "json":
        print(json.dumps(records, indent=2))
    elif arguments.format == "csv":
        _print_csv(records)
    else:
        _print_tables(boards, manifests)
    return 0


def _measure(board: Leaderboard) -> str:
    return f"{board.metric} ({board.goal})" if board.metric else "no metric"


def _record(board: Leaderboard, row: Row) -> Json:
    return {
        "rank": row.rank,
        "sweep": row.sweep,
        "trials": row.trials,
        "state": row.state,
        "params": {name: value for name, value in row.values.items() if value is not None or name in board.differing},
        "metric_name": board.metric,
        "goal": board.goal,
        "metric": row.metric,
        "spread": row.spread,
        "n": row.n,
        "gates": {name: row.gates[name] for name in board.gates},
        "seconds": round(row.spending.seconds, 3),
        "gpu_hours": round(row.spending.gpu_hours, 9),
        "cost_usd": finite(row.spending.cost_usd and round(row.spending.cost_usd, 9)),
        "place": row.place,
        "missing": row.missing,
        "launch": row.launch,
    }


def _print_csv(records: list[Json]) -> None:
    """`params` and `gates` get a column for each name in them."""
    records = [record | {"trials": " ".join(record["trials"])} for record in records]
    nested = {name: dict.fromkeys(key for record in records for key in record[name]) for name in ("params", "gates")}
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


def _print_tables(boards: list[Leaderboard], manifests: list[Manifest]) -> None:
    terminal = Terminal()
    for board in boards:
        table = _table(board, name_sweeps=len(manifests) > 1, name_trials=True)
        width = Measurement.get(terminal, terminal.options.update_width(_UNLIMITED_WIDTH), table).maximum
        if not terminal.is_terminal:  # One line a row, for grep.
            terminal.width = max(terminal.width, width)
        elif width > terminal.width and board.differing:  # An id only repeats the values.
            table = _table(board, name_sweeps=len(manifests) > 1, name_trials=False)
        terminal.show(table)
        if tie := tie_words([row.place for row in board.rows]):
            terminal.line(tie)
        if board.averaged:
            terminal.line(f"Mean and standard deviation of the n completed trials, over {', '.join(board.averaged)}.")
        if any(row.missing and row.rank for row in board.rows):
            terminal.line(INCOMPLETE_WORDS)
        terminal.line()
    terminal.line("A row counts its failed attempts, and its shared and reused stages in full.", "dim")
    terminal.line(f"Spent in all, with each attempt counted once: {spending_words(paid_by(manifests))}.")
    for manifest in manifests:
        if manifest["budget"] in DRY_RUN_BUDGETS:
            terminal.line(f"{manifest['sweep']} has budget {manifest['budget']}: it does not show how good a model is.")
        if caveat := manifest.get("caveat"):
            terminal.line(f"{manifest['sweep']}: {caveat}")


def _table(board: Leaderboard, *, name_sweeps: bool, name_trials: bool) -> Table:
    rows = board.rows
    columns: list[tuple[str, Sequence[str | Text]]] = [("rank", [short_number(row.place) for row in rows])]
    if name_sweeps:
        columns.append(("sweep", [row.sweep for row in rows]))
    if name_trials:
        columns.append(("trial", [r.trials[0] + (f" +{len(r.trials) - 1}" if r.trials[1:] else "") for r in rows]))
    columns += [(name, [_printable(row.values.get(name, "")) for row in rows]) for name in board.differing]
    if board.metric:
        columns.append((_measure(board), [short_number(row.metric) for row in rows]))
    if board.metric and board.averaged:
        columns += [("spread", [short_number(row.spread) for row in rows]), ("n", [str(row.n) for row in rows])]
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


def _state(row: Row) -> str:
    return "; ".join(filter(None, (row.state, missing_words(row.missing, row.size) if row.rank else "")))


def _printable(value: object) -> str:
    if isinstance(value, str) and value.isprintable():
        return value
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)
