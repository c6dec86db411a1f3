"""Where a step's metrics go: to metrics.jsonl, and from there to the trackers."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from workers.stage.files import JsonObject, last_row, read_log, replacing, write_jsonl
from workers.training.trackers import Mlflow, TensorBoard, Tracker, Wandb, drop_wandb_links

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


class MetricsLog(AbstractContextManager["MetricsLog"]):
    """metrics.jsonl, in which each step stands once however often the run is resumed, and its copies in trackers.

    The file is the record, so no failure of a tracker ends training.
    """

    def __init__(
        self, settings: "TrainingSettings", last_step: int, config: JsonObject, total_steps: int, withdrawn: JsonObject
    ) -> None:
        """The rows up to `last_step` stay. They may be a shorter run's, whose last one gets the values `withdrawn`."""

        def own(row: JsonObject) -> JsonObject:
            changes = {"total_steps": total_steps} | (withdrawn if row["step"] == last_step else {})
            return {name: changes.get(name, value) for name, value in row.items()}

        self._path, self._run_id = settings.output_dir / "metrics.jsonl", run_id(settings.output_dir)
        write_jsonl(self._path, (own(row) for row in read_log(self._path) if row["step"] <= last_step))
        self.last = last_row(self._path)
        self._trackers: dict[str, Tracker] = {}
        self._failed: set[str] = set()
        if settings.wandb_project:
            with self._forgiving("Weights & Biases"):
                self._trackers["Weights & Biases"] = Wandb(settings, self._run_id, config)
        if settings.mlflow_experiment:
            with self._forgiving("MLflow"):
                self._trackers["MLflow"] = Mlflow(settings, self._run_id, config)
        if settings.tensorboard:
            with self._forgiving("TensorBoard"):
                self._trackers["TensorBoard"] = TensorBoard(settings.output_dir, last_step + 1)

    def append(self, row: JsonObject) -> None:
        self.last = row | {"run_id": self._run_id, "timestamp": datetime.now(UTC).isoformat()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.last, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float) and name != "step"}
        for name, tracker in self._trackers.items():
            if name not in self._failed:
                with self._forgiving(name):
                    tracker.log(row["step"], numbers)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for name, tracker in self._trackers.items():
            with self._forgiving(name):
                tracker.close(error)
        with self._forgiving("Weights & Biases"):
            drop_wandb_links(self._path.parent)

    @contextmanager
    def _forgiving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name not in self._failed:
                print(f"Going on without {name}, which failed: {type(error).__name__}: {error}", flush=True)
            self._failed.add(name)
