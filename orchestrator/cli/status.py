"""`status`: one sweep, or the list of them."""

import argparse
import contextlib
import json
import platform
import shlex
import sqlite3
import time
from collections.abc import Iterator

from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from orchestrator.cli.board import STYLES, Board
from orchestrator.cli.summary import print_summary
from orchestrator.cli.terminal import Place, Terminal
from orchestrator.errors import UsageError
from orchestrator.formatting import stage_name
from orchestrator.records import UNENDED, Manifest, StageState
from orchestrator.store.catalog import ensure_catalog
from orchestrator.store.coordination import read_note
from orchestrator.store.database import ensure_database
from orchestrator.store.layout import Root, SweepPaths
from orchestrator.store.manifest import current_manifest, is_starting, started_sweep
from orchestrator.store.submissions import open_submission, tunnel_words

_WATCH_SECONDS = 0.5
_MOST_TRIALS_IN_FULL = 200


def status(arguments: argparse.Namespace) -> int:
    root, terminal = Root.at(arguments.root), Terminal()
    if root.sweeps():
        with contextlib.suppress(OSError, sqlite3.Error):  # A read-only root can still be looked at.
            ensure_database(root)
        ensure_catalog(root)
    if arguments.name is None:
        if arguments.watch:
            raise UsageError("--watch needs the name of a sweep.")
        _list_sweeps(terminal, root, as_json=arguments.json)
        return 0
    sweep = started_sweep(root, arguments.name, wait=arguments.watch)
    if arguments.watch:
        _watch(terminal, _manifests_while_running(root, sweep), silently=arguments.json)
    manifest = current_manifest(root, sweep)
    if arguments.json:
        print(json.dumps(manifest, indent=2 if terminal.is_terminal else None))
        return 0
    terminal.show(Board(manifest, fit_screen=len(manifest["trials"]) > _MOST_TRIALS_IN_FULL))
    if is_starting(sweep) and manifest["status"] != "queued":
        terminal.line("A new launch is starting. This is how the last one ended.")
    for text in manifest["notices"]:
        terminal.line(text)
    for stage in (*manifest["stages"], *manifest.get("services", ())) if arguments.commands else ():
        if stage["args"]:
            terminal.line(f"{stage_name(stage)}: {shlex.join(stage['args'])}")
    print_summary(terminal, manifest, Place(root.folder, sweep.name))
    if manifest["status"] == "running" and (submission := open_submission(sweep)):
        node = (read_note(sweep.lock) or {}).get("host")
        if manifest["dashboard"] and node:
            terminal.line(tunnel_words(manifest["dashboard"], node, platform.node()))
        terminal.line(f"It runs in Slurm job {submission.job}.")
    return 0


def _list_sweeps(terminal: Terminal, root: Root, *, as_json: bool) -> None:
    manifests = [current_manifest(root, sweep) for sweep in root.sweeps()]
    if as_json:
        print(json.dumps(manifests))
    elif not manifests:
        terminal.line(f"No sweep has been launched in {root.folder}.")
    else:
        table = Table("sweep", "status", "trials done", "last launched", box=None, pad_edge=False)
        for manifest in sorted(manifests, key=lambda manifest: -manifest["segment_started_at"]):
            table.add_row(
                Text(manifest["sweep"], overflow="fold"),
                Text(manifest["status"], STYLES[manifest["status"]]),
                f"{len(manifest['completed_run_ids'])}/{len(manifest['trials'])}",
                time.strftime("%Y-%m-%d %H:%M", time.localtime(manifest["segment_started_at"])),
            )
        terminal.show(table)


def _manifests_while_running(root: Root, sweep: SweepPaths) -> Iterator[Manifest]:
    while (manifest := current_manifest(root, sweep))["status"] in UNENDED:
        yield manifest
        time.sleep(_WATCH_SECONDS)


def _why_queued(manifest: Manifest) -> list[str]:
    return manifest["notices"][-1:] if manifest["status"] == "queued" else []


def _watch(terminal: Terminal, manifests: Iterator[Manifest], *, silently: bool) -> None:
    if terminal.is_interactive and not silently:
        with Live(console=terminal, auto_refresh=False, transient=True) as live:
            for manifest in manifests:
                live.update(Group(Board(manifest, fit_screen=True), *_why_queued(manifest)), refresh=True)
        return
    states: dict[int, StageState] = {}
    said: list[str] = []
    for manifest in manifests:
        if (words := _why_queued(manifest)) not in ([], said) and not silently:
            terminal.line((said := words)[0])
        for number, stage in (
            *enumerate(manifest["stages"]),
            *((~n, row) for n, row in enumerate(manifest.get("services", ()))),
        ):
            if stage["state"] != states.get(number, "pending") and not silently:
                terminal.line(f"{time.strftime('%H:%M:%S')} {stage['state']:9} {stage_name(stage)}")
            states[number] = stage["state"]
