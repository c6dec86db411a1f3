"""Reads the files in which a stage reports: its result file and its metrics by step."""

import contextlib
import json
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, AnyStr, TypeGuard

from orchestrator.records import Json
from orchestrator.redaction import redacted_json, secret_values
from orchestrator.store import finite_json
from orchestrator.store.trainer_state import STATE_FILE, SeveralTrainers, TrainerState, find_state

RESULT_FILE = "result.json"
METRICS_FILE = "metrics.jsonl"
# A result file is copied into the manifest, which is rewritten often.
_MOST_BYTES_A_VALUE = 4096
_METRICS_TAIL_BYTES = 1 << 16
_LONGEST_LINE = 1 << 23
_SURELY_A_SECRET = 16


def read_result_file(path: Path, secrets: list[str] | None = None) -> Json | None:
    """None if there is no such file, nor a Trainer's state in its place. Raises ValueError if it is no JSON object."""
    if state := find_state(path, RESULT_FILE):
        # Where `result` names the file, its own keys count too, as those of any result file do.
        values = (state.values if path.name == STATE_FILE else {}) | state.result()
    elif path.is_file():
        values = finite_json.loads(path.read_bytes())
    else:
        return None
    if not isinstance(values, dict):
        raise ValueError("expected a JSON object")
    secrets = secret_values() if secrets is None else secrets
    # Sentences often quote an exception. Elsewhere a short secret may be a word, or a part of a path.
    long_ones = [secret for secret in secrets if len(secret) >= _SURELY_A_SECRET]
    return {
        name: redacted_json(value, secrets if name in ("failures", "alerts", "highlights") else long_ones)
        for name, value in values.items()
        if len(json.dumps(value)) <= _MOST_BYTES_A_VALUE
    }


def result_file(path: Path) -> Path:
    """The file that a stage's `result` is read from."""
    with contextlib.suppress(SeveralTrainers):
        if state := find_state(path, RESULT_FILE):
            return state.file
    return path


def metrics_file(path: Path) -> Path:
    """The file that a stage's `metrics` are read from."""
    return state.file if (state := metrics_state(path)) else path


def metrics_state(path: Path) -> TrainerState | None:
    """The Trainer's state that stands in for this metrics file, if one does."""
    try:
        return find_state(path, METRICS_FILE)
    except SeveralTrainers:  # The guard says so.
        return None


def latest_metrics(path: Path) -> Json | None:
    """The last whole row that has a `step`."""
    if state := metrics_state(path):
        return {name: value for row in state.rows() for name, value in row.items()}
    return next(parsed_rows(reversed(read_tail(path, _METRICS_TAIL_BYTES).splitlines())), None)


def metrics_rows(path: Path) -> Iterator[Json]:
    """Every whole row that has a `step`, in the file's order. A stage that resumed may repeat a step."""
    if state := metrics_state(path):
        yield from state.rows()
        return
    with contextlib.suppress(OSError), path.open("rb") as file:
        yield from parsed_rows(whole_lines(file))


def whole_lines(file: IO[AnyStr]) -> Iterator[AnyStr]:
    """A line too long for any row is cut short, so that it reads as a torn one and is never held in memory."""
    while line := file.readline(_LONGEST_LINE):
        rest = line
        while len(rest) == _LONGEST_LINE and rest[-1:] not in ("\n", b"\n"):
            rest = file.readline(_LONGEST_LINE)
        yield line


def read_tail(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read(size)
    except OSError:
        return b""


def value_at(values: Json | None, name: str) -> Any:
    """`a.b` is the key "a.b" if there is one, else `b` inside `a`."""
    if not isinstance(values, dict):
        return None
    head, _, rest = name.partition(".")
    return values[name] if name in values else value_at(values.get(head), rest) if rest else None


def sentences_at(result: Json | None, name: str) -> list[str]:
    """A result's `failures`, `warnings`, `alerts` or `highlights`."""
    value = (result or {}).get(name)
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def mean_of(values: Sequence[float]) -> float:
    """Finite for any finite values. A single one stays as it is."""
    try:
        return statistics.fmean(values) if len(values) > 1 else values[0]
    except OverflowError:
        return float(statistics.mean(values))


def spread_of(values: Sequence[float]) -> float | None:
    """The sample standard deviation. None for one value, or if no float can hold it."""
    try:
        return statistics.stdev(values) if len(values) > 1 else None
    except OverflowError:
        return None


def parsed_rows(lines: Iterable[bytes]) -> Iterator[Json]:
    for line in lines:
        try:
            row = finite_json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict) and is_number(row.get("step")):
            yield row
