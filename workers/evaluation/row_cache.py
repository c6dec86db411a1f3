"""Keeps the rows of finished problems on disk, so that a killed stage loses only the batch in hand."""

import hashlib
import json
import os
from pathlib import Path
from typing import Generic, TypeVar

RowT = TypeVar("RowT")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


class RowCache(Generic[RowT]):
    def __init__(self, folder: Path, recipe: object) -> None:
        """`recipe` is all that decides a row, apart from its problem. Another recipe's rows are never taken."""
        self._path = folder / f".journal-{digest(recipe)}.jsonl"
        self.rows: dict[str, list[RowT]] = {}
        folder.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            file.seek(0)
            whole = 0
            for line in file:
                try:
                    # A line with no end was torn by a crash, and so has lost its closing brace here.
                    self.rows |= json.loads(line[:-1])
                except ValueError:
                    break
                whole += len(line)
            file.truncate(whole)

    def add(self, rows: dict[str, list[RowT]]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(rows) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self.rows |= rows

    def remove(self) -> None:
        for path in self._path.parent.glob(".journal-*.jsonl"):
            path.unlink()
