"""`orchestrator.db`: an index of every sweep's manifest, for queries. It can always be rebuilt.

It keeps SQLite's rollback journal, because write-ahead logging corrupts on network filesystems.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from orchestrator.store.documents import SCHEMA_VERSION, Json, refuse_newer
from orchestrator.store.layout import Root
from orchestrator.store.locks import Lock
from orchestrator.store.manifest import current_manifest

_PATIENCE_SECONDS = 5.0


def _columns(**names_by_type: str) -> dict[str, Any]:
    types = {"text": str, "integer": int, "real": float}
    return {name: types[kind] for kind, names in names_by_type.items() for name in names.split()}


_TABLES = {
    "sweeps": _columns(
        text="sweep status budget device training_mode metric goal best_run_id",
        integer="segment improved anti_hacking_passed",
        real="started_at finished_at",
    ),
    "trials": _columns(text="sweep id state params model_id", integer="rank", real="metric"),
    "stages": _columns(
        text="sweep stage key scope state run_ids path result error_message",
        integer="generation reused",
        real="elapsed_seconds",
    ),
    "attempts": _columns(
        text="sweep stage key run_ids args reason log host gpus error_message failure_analysis",
        integer="position segment generation attempt returncode",
        real="elapsed_seconds started_at finished_at",
    ),
}


def ensure_database(root: Root) -> None:
    """Rebuild the database if it is lost or corrupt."""
    if not _is_sound(root.database):
        with _exclusive(root):
            if not _is_sound(root.database):
                _rebuild(root)


def index_sweep(root: Root, manifest: Json) -> None:
    """Raises sqlite3.Error or OSError if the database is busy or cannot be written."""
    with _exclusive(root):
        try:
            _write(root.database, [manifest])
        except sqlite3.DatabaseError:
            if _is_sound(root.database):
                raise
            _rebuild(root)
            _write(root.database, [manifest])


def mean_seconds_by_stage(root: Root) -> dict[str, float]:
    query = "select stage, avg(elapsed_seconds) from attempts where reason is null and log is not null group by stage"
    try:
        with closing(_connect(root.database, "ro")) as connection:
            return dict(connection.execute(query).fetchall())
    except sqlite3.Error:
        return {}


@contextmanager
def _exclusive(root: Root) -> Iterator[None]:
    lock = Lock.acquire(root.database_lock, patience=_PATIENCE_SECONDS)
    if lock is None:
        raise sqlite3.OperationalError("database is locked")
    with lock:
        yield


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True, timeout=_PATIENCE_SECONDS)


def _is_sound(path: Path) -> bool:
    try:
        with closing(_connect(path, "rw")) as connection:
            refuse_newer(connection.execute("pragma user_version").fetchone()[0], path)
            tables = {name for (name,) in connection.execute("select name from sqlite_master")}
            return tables >= set(_TABLES) and connection.execute("pragma quick_check").fetchone() == ("ok",)
    except sqlite3.DatabaseError as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_BUSY


def _rebuild(root: Root) -> None:
    from sqlite_utils import Database  # Slow to import, and `status` seldom needs it.

    partial = root.database.with_name(".orchestrator.db.partial")
    partial.unlink(missing_ok=True)
    with closing(_connect(partial, "rwc")) as connection:
        database = Database(connection)
        for name, columns in _TABLES.items():
            database.table(name).create(columns).create_index(["sweep"])
        connection.execute(f"pragma user_version = {SCHEMA_VERSION}")
        connection.commit()
    _write(partial, [current_manifest(root, sweep) for sweep in root.sweeps()])
    for suffix in ("-journal", "-wal", "-shm"):
        Path(f"{root.database}{suffix}").unlink(missing_ok=True)
    partial.replace(root.database)


def _write(path: Path, manifests: list[Json]) -> None:
    from sqlite_utils import Database

    with closing(_connect(path, "rw")) as connection:
        database = Database(connection)
        with database.atomic():
            for manifest in manifests:
                attempts = [{**row, "position": position} for position, row in enumerate(manifest["commands"], 1)]
                rows = {**manifest, "sweeps": [manifest], "attempts": attempts}
                for name, columns in _TABLES.items():
                    table = database.table(name)
                    table.delete_where("sweep = ?", [manifest["sweep"]])
                    table.insert_all(
                        {**{column: row.get(column) for column in columns}, "sweep": manifest["sweep"]}
                        for row in rows[name]
                    )
