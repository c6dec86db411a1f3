"""Writes a stage's files so that a reader, or a crash, never sees half of one."""

import io
import json
import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

FORMAT_VERSION = 1
JsonObject = dict[str, Any]
"""JSON whose keys are not ours to fix: a user's row, or a result that several parts add to."""


@contextmanager
def replacing_bytes(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    with replacing_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="\n")
        yield text
        text.detach()  # Flushes it, and leaves the file open.


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which then takes the place of `folder`."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in filter(Path.is_file, partial.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with replacing(path) as file:
        file.writelines(json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n" for row in rows)


def read_jsonl(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def read_log(path: Path) -> Iterator[JsonObject]:
    """The rows of a file that is appended to, if it exists. What follows the last line end was torn by a crash."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def last_row(path: Path) -> JsonObject:
    """The last whole row of a file that is appended to. Empty if it has none."""
    return next(iter(deque(read_log(path), maxlen=1)), {})


def write_result(folder: Path, metrics: dict[str, Any]) -> None:
    """The stage's final metrics. Its `schema_version` stands for the layout of the whole folder."""
    write_json(folder / "result.json", {"schema_version": FORMAT_VERSION, **metrics})


def read_result(folder: Path) -> dict[str, Any]:
    metrics: dict[str, Any] = json.loads((folder / "result.json").read_text(encoding="utf-8"))
    return metrics


def result_if_any(folder: Path) -> dict[str, Any]:
    """Empty for a folder that is not a finished stage's."""
    return read_result(folder) if (folder / "result.json").is_file() else {}
