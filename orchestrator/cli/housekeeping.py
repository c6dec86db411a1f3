"""`pin`, `archive` and `gc`: the verbs that decide what a root keeps."""

import argparse
import shlex
import sqlite3
import time
from pathlib import Path

from rich.filesize import decimal

from orchestrator.cli.terminal import Place, Terminal
from orchestrator.errors import UsageError, near_match
from orchestrator.formatting import counted, duration
from orchestrator.program import PROGRAM
from orchestrator.store.archives import archive_sweeps
from orchestrator.store.catalog import add_pins, experiment_id, read_pins, update_catalog, write_pins
from orchestrator.store.database import forget_absent_sweeps
from orchestrator.store.housekeeping import Garbage, collect_garbage, find_garbage, housekeeping
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.manifest import current_manifest
from orchestrator.store.ranking import matching_ids, select_trials, stages_by_trial
from orchestrator.store.receipts import Receipt, read_verdict
from orchestrator.store.trees import space_freed
from orchestrator.store.whole_sweep import whole_sweep

_MOST_NAMED = 3


def pin(arguments: argparse.Namespace) -> int:
    root, terminal = Root.at(arguments.root), Terminal()
    if arguments.name is None:
        if arguments.remove or arguments.trial:
            raise UsageError("--remove and --trial need the name of a sweep.")
        _list_pins(root, terminal)
        return 0
    sweep, _, trial = arguments.name.partition("/")
    patterns = [*arguments.trial, *([trial] if trial else [])]
    if not (arguments.remove and root.pins.exists()):
        root.launched_sweep(sweep)
    with housekeeping(root, terminal.line):
        trials = _unpin(root, sweep, patterns) if arguments.remove else _pin(root, sweep, patterns, terminal)
    for name in trials:
        terminal.line(f"{'Unpinned' if arguments.remove else 'Pinned'} {experiment_id(sweep, name)}")
    _refresh_indexes(root, terminal)
    return 0


def _pin(root: Root, sweep: str, patterns: list[str], terminal: Terminal) -> list[str]:
    manifest = whole_sweep(current_manifest(root, root.launched_sweep(sweep)))
    chosen = select_trials(manifest["trials"], patterns)
    stages = stages_by_trial(manifest["stages"])
    completed = [trial for trial in chosen if trial in manifest["completed_run_ids"]]
    if not completed:
        raise UsageError(f"Only completed trials can be pinned, and none of these is. See `status {sweep}`.")
    paths = (stage["path"] for trial in completed for stage in stages[trial].values())
    if gone := [path for path in paths if path and not Path(path).exists()]:
        raise UsageError(f"{gone[0]} is gone, so there is nothing to keep. `rerun {sweep}` makes it again.")
    add_pins(root, manifest, completed)
    if left_out := [trial for trial in chosen if trial not in completed]:
        terminal.line(f"Not completed, so not pinned: {', '.join(left_out)}", "yellow")
    return completed


def _unpin(root: Root, sweep: str, patterns: list[str]) -> list[str]:
    pins = read_pins(root)
    pinned = [pin["trial"] for pin in pins if pin["sweep"] == sweep]
    if not pinned:
        raise UsageError(f"No trial of {sweep} is pinned.{near_match(sweep, {pin['sweep']: 0 for pin in pins})}")
    trials = matching_ids(pinned, patterns)
    write_pins(root, [pin for pin in pins if pin["sweep"] != sweep or pin["trial"] not in trials])
    return trials


def _list_pins(root: Root, terminal: Terminal) -> None:
    pins, place = read_pins(root), Place(root.folder)
    for pin in pins:
        terminal.line(pin["experiment_id"], "bold")
        for path in pin["paths"]:
            terminal.line(f"    {place.path(path)}")
    if not pins:
        terminal.line(f"Nothing is pinned in {root.folder}.")


def archive(arguments: argparse.Namespace) -> int:
    root, terminal = Root.at(arguments.root), Terminal()
    archived = archive_sweeps(root, arguments.names, Path(arguments.to) if arguments.to else None, terminal.line)
    _refresh_indexes(archived.bundle, terminal)
    _refresh_indexes(root, terminal)
    place = Place(archived.bundle.folder)
    terminal.line(f"Archived {', '.join(dict.fromkeys(arguments.names))} in {place.path('')}.")
    if archived.kept:
        terminal.line(f"The root keeps its copy of {counted(archived.kept, 'result')}: shared, pinned or in use.")
    terminal.line(f"To open it: {place.verb('results')}")
    for name in archived.changed:
        terminal.line(f"{name} is no longer what the bundle holds, so it stays here too. Archive it again.", "bold red")
    return 1 if archived.changed else 0


def gc(arguments: argparse.Namespace) -> int:
    root, terminal = Root.at(arguments.root), Terminal()
    if not (root.database.exists() or root.receipts_folder.exists() or root.sweeps()):
        raise UsageError(f"No sweep has been launched in {root.folder}. Is --root right?")
    place = Place(root.folder)
    for record in root.read_archives():
        if not record["finished_at"]:
            terminal.line(f"An archive has not finished. To finish it: {place.verb('archive', *record['sweeps'])}")
    if arguments.yes:
        garbage = collect_garbage(root, terminal.line, dropped=arguments.dropped, disposable=arguments.disposable)
        _refresh_indexes(root, terminal)
    else:
        garbage = find_garbage(root, dropped=arguments.dropped)
    for path, size in garbage.sizes.items():
        terminal.line(f"{decimal(size):>10}  {place.path(path)}  {_origin(root, path)}")
    for why, folders in garbage.spared.items():
        size = sum(space_freed(folders).values())
        terminal.line(f"Kept {counted(len(folders), 'result')} ({decimal(size)}): {why}.")
    command = f"{PROGRAM} {shlex.join(arguments.command_line)}"
    amount = f"{counted(len(garbage.sizes), 'folder')} ({decimal(sum(garbage.sizes.values()))})"
    if garbage.sizes:
        unused = f"No sweep refers to {amount}. To delete: {command} --yes"
        terminal.line(f"Deleted {amount}." if arguments.yes else unused)
    if arguments.disposable:
        _list_disposable(root, garbage, terminal)
    if not garbage.sizes and not (arguments.disposable and garbage.disposable):
        terminal.line("Nothing to delete.")
    if garbage.disposable:
        terminal.line(_disposable_total(garbage, arguments, command))
    return 0


def _list_disposable(root: Root, garbage: Garbage, terminal: Terminal) -> None:
    place = Place(root.folder)
    for result, size in garbage.disposable.items():
        folder = root.result_folder(result)
        terminal.line(f"{decimal(size):>10}  disposable in {place.path(folder)}  {_origin(root, folder)}")
    for why, results in garbage.disposable_spared.items():
        size = sum(space_freed(path for paths in results.values() for path in paths).values())
        names = ", ".join(map(str, list(results)[:_MOST_NAMED]))
        more = f" and {len(results) - _MOST_NAMED:,} more" if len(results) > _MOST_NAMED else ""
        terminal.line(f"Kept the disposable files of {names}{more} ({decimal(size)}): {why}.")


def _disposable_total(garbage: Garbage, arguments: argparse.Namespace, command: str) -> str:
    size = decimal(sum(garbage.disposable.values()))
    files = f"the disposable files of {counted(len(garbage.disposable), 'result')}"
    loss = "Results stay valid without them, but cannot be grown, and their optimizer state is lost."
    if not arguments.disposable:
        return f"--disposable would free {size}: {files}, such as checkpoints. {loss}"
    if arguments.yes:
        return f"Deleted {files} ({size}). {loss}"
    return f"{size} can be freed: {files}. {loss} To delete: {command} --yes"


def _origin(root: Root, folder: Path) -> str:
    """A key alone does not tell what would be given up."""
    if folder.name.startswith("."):
        return "left by an interrupted gc or archive"
    receipt = read_verdict(root, ResultId.parse(folder.name))
    if not isinstance(receipt, Receipt):
        return "unfinished"
    attempt = receipt.attempt
    trial = f"/{attempt.run_ids[0]}" if len(attempt.run_ids) == 1 else ""
    day = time.strftime("%Y-%m-%d", time.localtime(attempt.started_at))
    return f"made by {attempt.sweep}{trial} on {day} in {duration(attempt.elapsed_seconds)}"


def _refresh_indexes(root: Root, terminal: Terminal) -> None:
    """Bring the catalog and the database up to date, after a verb has changed what a root holds."""
    if complaint := update_catalog(root):
        terminal.line(complaint, "yellow")
    try:
        forget_absent_sweeps(root)
    except (sqlite3.Error, OSError, UsageError) as error:
        terminal.line(f"{root.database} was not updated: {error}", "yellow")
