"""`gc`: show, or delete, the results that nothing needs."""

import argparse
import shlex
from pathlib import Path

from rich.filesize import decimal

from orchestrator.cli.indexes import refresh_indexes
from orchestrator.cli.main import PROGRAM
from orchestrator.cli.terminal import Terminal
from orchestrator.cli.words import Place, counted
from orchestrator.errors import UsageError
from orchestrator.store.archives import read_archives
from orchestrator.store.garbage import collect_garbage, find_garbage
from orchestrator.store.layout import Root
from orchestrator.store.trees import size_of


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
        terminal.line(f"{decimal(size):>10}  {place.path(path)}")
    for why, folders in garbage.spared.items():
        terminal.line(f"Kept {counted(len(folders), 'result')} ({decimal(sum(map(size_of, folders)))}): {why}.")
    amount = f"{counted(len(garbage.sizes), 'folder')} ({decimal(sum(garbage.sizes.values()))})"
    if not garbage.sizes:
        terminal.line("Nothing to delete.")
    elif arguments.yes:
        terminal.line(f"Deleted {amount}.")
    else:
        terminal.line(f"No sweep refers to {amount}. To delete: {PROGRAM} {shlex.join(arguments.command_line)} --yes")
    return 0
