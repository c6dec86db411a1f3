"""Where a step's metrics go: to metrics.jsonl, and from there to the trackers."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workers.stage.files import replacing, write_jsonl
from workers.training.trackers import Trackers

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.training.settings import TrainingSettings

_RUN_ID_FILE = ".run-id"


def run_id(output_dir: Path) -> str:
    """One for all the attempts at a run."""
    path = output_dir / _RUN_ID_FILE
    if not path.exists():
        with replacing(path) as file:
            file.write(uuid.uuid4().hex[:24])
    return path.read_text(encoding="utf-8")


def forget_run_id(output_dir: Path) -> None:
    """The run has finished, and another in the same folder must not continue it."""
    (output_dir / _RUN_ID_FILE).unlink(missing_ok=True)


class MetricsLog:
    """metrics.jsonl, in which each step stands once however often the run is resumed."""

    def __init__(self, output_dir: Path, last_step: int, trackers: Trackers) -> None:
        self._path, self._run_id, self._trackers = output_dir / "metrics.jsonl", run_id(output_dir), trackers
        # What follows the last line end is a row that a crash tore.
        lines = self._path.read_text(encoding="utf-8").split("\n")[:-1] if self._path.exists() else []
        kept = [row for row in map(json.loads, lines) if row["step"] <= last_step]
        write_jsonl(self._path, kept)
        self.last: dict[str, Any] = kept[-1] if kept else {}

    def append(self, row: dict[str, Any]) -> None:
        self.last = row | {"run_id": self._run_id, "timestamp": datetime.now(UTC).isoformat()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.last, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._trackers.log(row)


@contextmanager
def logging_metrics(settings: "TrainingSettings", last_step: int, config: dict[str, Any]) -> Iterator[MetricsLog]:
    """The rows up to `last_step` stay."""
    trackers = Trackers(settings, run_id(settings.output_dir), last_step + 1, config)
    succeeded = False
    try:
        yield MetricsLog(settings.output_dir, last_step, trackers)
        succeeded = True
    finally:
        trackers.close(succeeded)
