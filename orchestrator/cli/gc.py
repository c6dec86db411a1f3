"""`gc`: show, or delete, the results that nothing needs."""

import argparse
import shlex
import time
from pathlib import Path

from rich.filesize import decimal

from orchestrator.cli.indexes import refresh_indexes
from orchestrator.cli.main import PROGRAM
from orchestrator.cli.terminal import Terminal
from orchestrator.cli.words import Place, counted, duration
from orchestrator.errors import UsageError
from orchestrator.store.archives import read_archives
from orchestrator.store.garbage import collect_garbage, find_garbage
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.receipts import Receipt, read_verdict
from orchestrator.store.trees import space_freed


def main(arguments: argparse.Namespace) -> int:
    root, terminal = Root.at(arguments.root), Terminal()
    if not (root.database.exists() or root.receipts_folder.exists() or root.sweeps()):
        raise UsageError(f"No sweep has been launched in {root.folder}. Is --root right?")
    place = Place(root.folder, "", Path.cwd())
    for record in read_archives(root):
        if not record["finished_at"]:
            terminal.line(f"An archive has not finished. To finish it: {place.verb('archive', *record['sweeps'])}")
    if arguments.yes:
        garbage = collect_garbage(root, terminal.line, dropped=arguments.dropped)
        refresh_indexes(root, terminal)
    else:
        garbage = find_garbage(root, dropped=arguments.dropped)
    for path, size in garbage.sizes.items():
        terminal.line(f"{decimal(size):>10}  {place.path(path)}  {_origin(root, path)}")
    for why, folders in garbage.spared.items():
        size = sum(space_freed(folders).values())
        terminal.line(f"Kept {counted(len(folders), 'result')} ({decimal(size)}): {why}.")
    amount = f"{counted(len(garbage.sizes), 'folder')} ({decimal(sum(garbage.sizes.values()))})"
    if not garbage.sizes:
        terminal.line("Nothing to delete.")
    elif arguments.yes:
        terminal.line(f"Deleted {amount}.")
    else:
        terminal.line(f"No sweep refers to {amount}. To delete: {PROGRAM} {shlex.join(arguments.command_line)} --yes")
    return 0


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
