"""`orchestrator.db`: an index of every sweep's manifest and metrics, for queries. It can always be rebuilt.

It keeps SQLite's rollback journal, because write-ahead logging corrupts on network filesystems.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.errors import UsageError
from orchestrator.records import Json, Manifest
from orchestrator.store.coordination import Lock
from orchestrator.store.documents import SCHEMA_VERSION, refuse_newer
from orchestrator.store.figures import stage_figures
from orchestrator.store.history import metrics_path
from orchestrator.store.layout import Root
from orchestrator.store.manifest import current_manifest
from orchestrator.store.metrics import is_number, metrics_file, metrics_rows
from orchestrator.store.spending import TrialSpending, time_of
from orchestrator.store.whole_sweep import whole_sweep

if TYPE_CHECKING:
    from sqlite_utils import Database

_PATIENCE_SECONDS = 5.0
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN)


def _columns(**names_by_type: str) -> dict[str, type]:
    types: dict[str, type] = {"text": str, "integer": int, "real": float}
    return {name: types[kind] for kind, names in names_by_type.items() for name in names.split()}


SWEEP_TABLES = {
    "sweeps": _columns(
        text="sweep status budget device training_mode metric goal best_run_id",
        integer="segment improved anti_hacking_passed",
        real="started_at finished_at",
    ),
    "trials": _columns(text="sweep id state params model_id", integer="rank", real="metric seconds gpu_hours cost_usd"),
    "stages": _columns(
        text="sweep stage key scope state run_ids path result error_message metrics figures",
        integer="generation reused",
        real="elapsed_seconds cost_usd",
    ),
    "attempts": _columns(
        text="sweep stage key run_ids args reason log host gpus error_message failure_analysis",
        integer="position segment generation attempt returncode part nodes",
        real="elapsed_seconds started_at finished_at gpu_hours",
    ),
}
# A metrics file is held once, however many sweeps and trials share it, with one JSON object a step.
METRICS_TABLES = {
    "metric_files": _columns(text="path stamp"),
    "metric_steps": _columns(text="path figures", integer="step"),
}
VIEWS = {
    "trial_results": """
        select t.sweep, t.id as trial, t.state, t.rank, t.params, t.model_id, s.metric as metric_name, s.goal,
               t.metric, t.seconds, t.gpu_hours, t.cost_usd
        from trials t join sweeps s using (sweep)""",
    # A sweep's own stages ran for its best trial.
    "trial_figures": """
        select s.sweep, trial.value as trial, s.stage, figure.key as name, figure.value as value
        from stages s join sweeps w using (sweep),
             json_each(case s.scope when 'trial' then s.run_ids else json_array(w.best_run_id) end) trial,
             json_each(s.figures) figure
        where trial.value is not null""",
    "trial_attempts": """
        select a.sweep, trial.value as trial, a.stage, a.segment, a.attempt, a.position,
               json_array_length(a.run_ids) as shared_by, a.returncode, a.reason, a.started_at, a.elapsed_seconds,
               a.gpu_hours, a.host, a.log, a.error_message, a.part
        from attempts a, json_each(a.run_ids) trial""",
    "trial_metrics": """
        select s.sweep, trial.value as trial, s.stage, m.step, figure.key as name, figure.value as value
        from stages s, json_each(s.run_ids) trial
        join metric_steps m on m.path = s.metrics, json_each(m.figures) figure
        where s.scope = 'trial'""",
}


def ensure_database(root: Root) -> None:
    """Rebuild the database if it is lost or corrupt, or lacks part of the present layout."""
    if not _is_sound(root.database):
        with _exclusive(root):
            if not _is_sound(root.database):
                _repair(root)


def index_sweep(root: Root, manifest: Manifest) -> None:
    """Raises sqlite3.Error or OSError if the database is busy or cannot be written."""
    with _exclusive(root):
        try:
            with _transaction(root.database) as database:
                _write(database, manifest)
        except sqlite3.DatabaseError as error:
            if _code(error) not in _DAMAGED and _is_sound(root.database):
                raise
            _repair(root)
            with _transaction(root.database) as database:
                _write(database, manifest)


def forget_absent_sweeps(root: Root) -> None:
    ensure_database(root)
    with _exclusive(root), _transaction(root.database) as database:
        indexed = {name for (name,) in database.execute("select sweep from sweeps")}
        for name in indexed - {sweep.name for sweep in root.sweeps()}:
            for table in SWEEP_TABLES:
                database.table(table).delete_where("sweep = ?", [name])
        _forget_unused_metrics(database)


def mean_seconds_by_stage(root: Root) -> dict[str, float]:
    query = "select stage, avg(elapsed_seconds) from attempts where reason is null and log is not null group by stage"
    try:
        with closing(_connect(root.database, "ro")) as connection:
            return dict(connection.execute(query).fetchall())
    except sqlite3.Error:
        return {}


def _exclusive(root: Root) -> Lock:
    if lock := Lock.acquire(root.database_lock, patience=_PATIENCE_SECONDS):
        return lock
    raise sqlite3.OperationalError("database is locked")


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True, timeout=_PATIENCE_SECONDS)


@contextmanager
def _transaction(path: Path, mode: str = "rw") -> Iterator["Database"]:
    from sqlite_utils import Database  # Slow to import, and `status` seldom needs it.

    with closing(_connect(path, mode)) as connection:
        database = Database(connection, execute_plugins=False)
        with connection:
            connection.execute("begin immediate")
            refuse_newer(connection.execute("pragma user_version").fetchone()[0], path)
            yield database


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_sound(path: Path) -> bool:
    try:
        with closing(_connect(path, "rw")) as connection:
            version = connection.execute("pragma user_version").fetchone()[0]
            refuse_newer(version, path)
            if version != SCHEMA_VERSION or not _has_layout(connection):
                return False
            # The metrics are nearly all of the file, and too much to check on every `status`.
            checks = (connection.execute(f"pragma quick_check({table})").fetchone() for table in SWEEP_TABLES)
            return all(row == ("ok",) for row in checks)
    except sqlite3.DatabaseError as error:
        return _code(error) == sqlite3.SQLITE_BUSY


def _has_layout(connection: sqlite3.Connection) -> bool:
    def columns(name: str) -> set[str]:
        return {column for (column,) in connection.execute("select name from pragma_table_info(?)", [name])}

    tables = {**SWEEP_TABLES, **METRICS_TABLES}
    return all(columns(name) >= wanted.keys() for name, wanted in tables.items()) and all(map(columns, VIEWS))


def _repair(root: Root) -> None:
    """In place if the file is whole, so that tables and views of the user's own survive an upgrade."""
    try:
        with _transaction(root.database) as database:
            if database.execute("pragma quick_check").fetchone() == ("ok",):
                _fill(database, root)
                return
    except sqlite3.DatabaseError as error:
        if _code(error) not in _DAMAGED:
            raise
    partial = root.database.with_name(".orchestrator.db.partial")
    partial.unlink(missing_ok=True)
    with _transaction(partial, "rwc") as database:
        _fill(database, root)
    for suffix in ("-journal", "-wal", "-shm"):
        Path(f"{root.database}{suffix}").unlink(missing_ok=True)
    partial.replace(root.database)


def _fill(database: "Database", root: Root) -> None:
    for tables, indexed in ((SWEEP_TABLES, "sweep"), (METRICS_TABLES, "path")):
        for name, columns in tables.items():
            database.table(name).create(columns, replace=True).create_index([indexed])
    for name, query in VIEWS.items():
        database.create_view(name, query, replace=True)
    database.execute(f"pragma user_version = {SCHEMA_VERSION}")
    for sweep in root.sweeps():
        with suppress(UsageError):  # A damaged sweep must not keep the others from being launched.
            _write(database, current_manifest(root, sweep))


def _write(database: "Database", manifest: Manifest) -> None:
    manifest = whole_sweep(manifest)
    spending = TrialSpending(manifest)
    rows: dict[str, Sequence[Mapping[str, object]]] = {
        "sweeps": [manifest],
        "trials": [{**trial, **asdict(spending.of([trial["id"]]))} for trial in manifest["trials"]],
        "stages": _stage_rows(database, manifest),
        "attempts": [
            {**row, "position": n, "gpu_hours": None if row["elapsed_seconds"] is None else time_of(row).gpu_hours}
            for n, row in enumerate(manifest["commands"], 1)
        ],
    }
    for name, columns in SWEEP_TABLES.items():
        table = database.table(name)
        table.delete_where("sweep = ?", [manifest["sweep"]])
        named = ({**row, "sweep": manifest["sweep"]} for row in rows[name])
        table.insert_all({column: _storable(row.get(column)) for column in columns} for row in named)
    known = dict(database.execute("select path, stamp from metric_files").fetchall())
    for path in filter(None, {metrics_path(stage) for stage in manifest["stages"] if stage["state"] != "running"}):
        _write_metrics(database, path, known.get(path))
    _forget_unused_metrics(database)


def _stage_rows(database: "Database", manifest: Manifest) -> list[Mapping[str, object]]:
    """A running sweep is indexed again and again, and each result's file is read only the first time."""
    query = "select path, result, figures from stages where sweep = ? and state = 'ok' and figures is not null"
    known = {(path, result): figures for path, result, figures in database.execute(query, [manifest["sweep"]])}
    root = Root(Path(manifest["root"]))
    rows: list[Mapping[str, object]] = []
    for stage in manifest["stages"]:
        result = _storable(stage["result"])
        figures = known.get((stage["path"], result)) or stage_figures(root, stage)
        rows.append({**stage, "result": result, "metrics": metrics_path(stage), "figures": figures})
    return rows


def _storable(value: object) -> object:
    """SQLite takes no whole number beyond 64 bits, and no half of a character, as in a model's text cut short."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return float(value) if isinstance(value, int) and value.bit_length() > 63 else value


def _write_metrics(database: "Database", path: str, known_stamp: str | None) -> None:
    try:
        status = metrics_file(Path(path)).stat()
    except OSError:
        return
    if (stamp := f"{status.st_size} {status.st_mtime_ns}") == known_stamp:
        return
    _forget_metrics(database, path)
    database.table("metric_files").insert({"path": path, "stamp": stamp})
    rows = ((float(row.pop("step")), _numbers(row)) for row in metrics_rows(Path(path)))
    if not _insert_steps(database, path, rows):
        # A resume repeated steps. SQLite sorts on disk, so a long file is never held in memory.
        (last,) = database.execute("select max(rowid) from metric_steps").fetchone()
        query = "select step, figures from metric_steps where path = ? and rowid <= ? order by step, rowid"
        stored = ((step, json.loads(figures).items()) for step, figures in database.execute(query, [path, last]))
        _insert_steps(database, path, stored)
        database.execute("delete from metric_steps where path = ? and rowid <= ?", [path, last])


def _insert_steps(database: "Database", path: str, rows: Iterable[tuple[float, Iterable[tuple[str, float]]]]) -> bool:
    """Neighbours with one step are merged, and the later value wins. Returns whether the steps rose throughout."""
    before, rising = float("-inf"), True
    for step, own in groupby(rows, itemgetter(0)):
        figures = _storable({name: value for _, numbers in own for name, value in numbers})
        database.execute("insert into metric_steps (path, step, figures) values (?, ?, ?)", [path, step, figures])
        before, rising = step, rising and step > before
    return rising


def _numbers(row: Json, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}.")
        elif is_number(value):
            yield prefix + name, value


def _forget_unused_metrics(database: "Database") -> None:
    for (path,) in database.execute("select path from metric_files except select metrics from stages").fetchall():
        _forget_metrics(database, path)


def _forget_metrics(database: "Database", path: str) -> None:
    for name in METRICS_TABLES:
        database.table(name).delete_where("path = ?", [path])
