"""`archive`: move sweeps and their results into a bundle."""

import argparse
from pathlib import Path

from orchestrator.cli.indexes import refresh_indexes
from orchestrator.cli.terminal import Terminal
from orchestrator.cli.words import Place, counted
from orchestrator.store.archives import archive_sweeps
from orchestrator.store.layout import Root


def main(arguments: argparse.Namespace) -> int:
    root, terminal = Root.at(arguments.root), Terminal()
    archived = archive_sweeps(root, arguments.names, Path(arguments.to) if arguments.to else None, terminal.line)
    refresh_indexes(archived.bundle, terminal)
    refresh_indexes(root, terminal)
    place = Place(archived.bundle.folder, "", Path.cwd())
    terminal.line(f"Archived {', '.join(dict.fromkeys(arguments.names))} in {place.path('')}.")
    if archived.kept:
        terminal.line(f"The root keeps its copy of {counted(archived.kept, 'result')}: shared, pinned or in use.")
    terminal.line(f"To open it: {place.verb('results')}")
    for name in archived.changed:
        terminal.line(f"{name} is no longer what the bundle holds, so it stays here too. Archive it again.", "bold red")
    return 1 if archived.changed else 0
