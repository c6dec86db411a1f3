"""What a stopped run leaves for the next attempt: its checkpoints."""

import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from workers.stage.errors import StageError
from workers.stage.files import JsonObject, replacing_bytes
from workers.training.method import State

CHECKPOINT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    step: int
    """The last finished step. The draws and the learning rate of the next follow from it."""
    totals: dict[str, float]
    learner: State
    method: State
    unlogged: JsonObject | None = None
    """The step's row of metrics, if it still waits for an evaluation."""


class Checkpoints:
    def __init__(self, output_dir: Path, recipe: JsonObject, keep: int) -> None:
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
            return Checkpoint(saved["step"], saved["totals"], saved["learner"], saved["method"], saved["unlogged"])
        return None

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob("step-*.pt"), reverse=True)
