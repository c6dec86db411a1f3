"""A file of JSON lines to which several threads, processes and nodes append, and which each of them follows."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from workers.stage.files import JsonObject


class SharedLog:
    def __init__(self, path: Path, first_key: str) -> None:
        """Every row starts with `first_key`, by which one is found after a line that a crash tore."""
        self.path, self._start, self._offset = path, f'{{"{first_key}": '.encode(), 0

    def append(self, row: JsonObject, *, durable: bool = False) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab", buffering=0) as file:
            # On NFS, two nodes' appends overwrite each other without it. Some file systems have no locks.
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            file.write(json.dumps(row).encode() + b"\n")
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # A forked process may have the file open too.
            if durable:
                os.fsync(file.fileno())

    def new_rows(self) -> Iterator[JsonObject]:
        """The whole rows that any writer has added since the last call. One thread at a time may ask."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                with suppress(ValueError):
                    yield json.loads(line[line.rfind(self._start) :])

    def move_to(self, path: Path) -> None:
        """The log then starts again, empty."""
        self.path.replace(path)
        self._offset = 0
