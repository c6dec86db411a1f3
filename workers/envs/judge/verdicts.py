"""verdicts.jsonl: the scores that a stage's judges have given, so that no attempt pays for one twice."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workers.stage.files import FORMAT_VERSION, JsonObject
from workers.stage.shared_log import SharedLog


@dataclass(frozen=True)
class Verdict:
    score: float | None
    """On the judge's own scale. None if there is an `error`."""
    text: str = ""
    error: str | None = None


class Verdicts:
    def __init__(self, folder: Path) -> None:
        self._log, self._lock = SharedLog(folder / "verdicts.jsonl", "schema_version"), threading.Lock()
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
                    row = {"key": key, **about, "score": verdict.score, "text": verdict.text}
                    self._log.append({"schema_version": FORMAT_VERSION} | row)
                own.set_result(verdict)
            except BaseException as error:
                own.set_exception(error)
            finally:
                with self._lock:
                    del self._in_flight[key]
        return first.result()

    def _read_new_lines(self) -> None:
        for row in self._log.new_rows():
            with suppress(ValueError, KeyError, TypeError):
                if row["schema_version"] == FORMAT_VERSION:
                    self._scores[row["key"]] = float(row["score"])
