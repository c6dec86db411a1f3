"""verdicts.jsonl: the scores that a stage's judges have given, so that no attempt pays for one twice."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workers.stage.files import FORMAT_VERSION, JsonObject


@dataclass(frozen=True)
class Verdict:
    score: float | None
    """On the judge's own scale. None if there is an `error`."""
    text: str = ""
    error: str | None = None


class Verdicts:
    """Several threads and processes may share the file: each line is one appending write."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "verdicts.jsonl"
        self._lock, self._read = threading.Lock(), 0
        self._scores: dict[str, float] = {}
        self._in_flight: dict[str, Future[Verdict]] = {}

    def get(self, key: str, ask: Callable[[], Verdict], about: JsonObject) -> Verdict:
        """Those who want a verdict that is being asked for share its outcome. Only a score is kept, with `about`."""
        own: Future[Verdict] = Future()
        with self._lock:
            self._read_new_lines()
            if key in self._scores:
                return Verdict(self._scores[key])
            first = self._in_flight.setdefault(key, own)
        if first is own:
            try:
                if (verdict := ask()).score is not None:
                    self._append({"key": key, **about, "score": verdict.score, "text": verdict.text})
                own.set_result(verdict)
            except BaseException as error:
                own.set_exception(error)
            finally:
                with self._lock:
                    del self._in_flight[key]
        return first.result()

    def _append(self, row: JsonObject) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps({"schema_version": FORMAT_VERSION} | row).encode() + b"\n")

    def _read_new_lines(self) -> None:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._read)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._read += len(line)
                # A line that a crash tore has the next one glued to it.
                with suppress(ValueError, KeyError, TypeError):
                    row = json.loads(line[line.rfind(b'{"schema_version": ') :])
                    if row["schema_version"] == FORMAT_VERSION:
                        self._scores[row["key"]] = float(row["score"])
