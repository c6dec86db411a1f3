"""What a stopped run leaves for the next attempt: checkpoints, and the metrics up to them."""

import json
import os
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from workers.command import StageError
from workers.files import replacing_bytes, write_jsonl

CHECKPOINT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    step: int
    """The last finished step. The data, the draws and the learning rate of the next follow from it."""
    totals: dict[str, float]
    learner: dict[str, Any]


class Checkpoints:
    def __init__(self, output_dir: Path, recipe: dict[str, Any], keep: int) -> None:
        self._folder = output_dir / "checkpoints"
        self._recipe = recipe
        self._keep = keep

    def save(self, checkpoint: Checkpoint) -> None:
        with replacing_bytes(self._folder / f"step-{checkpoint.step:08d}.pt") as file:
            torch.save({"schema_version": CHECKPOINT_VERSION, "recipe": self._recipe, **vars(checkpoint)}, file)
        # Files of later steps are damaged ones that `latest` passed over, and must not push this one out.
        sound = [path for path in self._newest_first() if int(path.stem.removeprefix("step-")) <= checkpoint.step]
        for path in set(self._folder.iterdir()).difference(sound[: self._keep]):
            path.unlink()

    def latest(self) -> Checkpoint | None:
        for path in self._newest_first():
            try:
                saved = torch.load(path, map_location="cpu", weights_only=True)
            except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
                print(f"Passing over the damaged checkpoint {path}", flush=True)
                continue
            if saved["schema_version"] > CHECKPOINT_VERSION:
                raise StageError(f"{path} was written by a newer release. Upgrade, or delete {self._folder}.")
            if changed := [name for name, value in saved["recipe"].items() if self._recipe.get(name) != value]:
                raise StageError(
                    f"{path} belongs to a run with another {', '.join(changed)}. "
                    f"Use another output folder, or delete {self._folder} to start again."
                )
            return Checkpoint(saved["step"], saved["totals"], saved["learner"])
        return None

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob("step-*.pt"), reverse=True)


class MetricsLog:
    """metrics.jsonl, in which each step stands once however often the run is resumed."""

    def __init__(self, output_dir: Path, resumed_step: int) -> None:
        self._path = output_dir / "metrics.jsonl"
        # What follows the last line end is a row that a crash tore.
        lines = self._path.read_text(encoding="utf-8").split("\n")[:-1] if self._path.exists() else []
        kept = [json.loads(line) for line in lines[:resumed_step]]
        write_jsonl(self._path, kept)
        self.last: dict[str, Any] = kept[-1] if kept else {}

    def append(self, row: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self.last = row
