"""Brings the catalog and the database up to date, after a verb has changed what a root holds."""

import sqlite3

from orchestrator.cli.terminal import Terminal
from orchestrator.errors import UsageError
from orchestrator.store.catalog import update_catalog
from orchestrator.store.database import forget_absent_sweeps
from orchestrator.store.layout import Root


def refresh_indexes(root: Root, terminal: Terminal) -> None:
    if complaint := update_catalog(root):
        terminal.line(complaint, "yellow")
    try:
        forget_absent_sweeps(root)
    except (sqlite3.Error, OSError, UsageError) as error:
        terminal.line(f"{root.database} was not updated: {error}", "yellow")
