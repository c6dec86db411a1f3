"""What a stopped run leaves for the next attempt: its checkpoints."""

import pickle
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from workers.stage.errors import StageError
from workers.stage.files import JsonObject, replacing_bytes
from workers.training.method import State
from workers.training.recipe import with_raised_limit

CHECKPOINT_VERSION = 1
_FOLDER = "checkpoints"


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
    def __init__(self, output_dir: Path, recipe: JsonObject, keep: int, limit: str | None = None) -> None:
        """`limit` names the one setting that may be higher than when a checkpoint was saved."""
        self._folder = output_dir / _FOLDER
        self._recipe = recipe
        self._keep = keep
        self._limit = limit

    def save(self, checkpoint: Checkpoint, keep: int | None = None) -> None:
        with replacing_bytes(self._folder / f"step-{checkpoint.step:08d}.pt") as file:
            torch.save({"schema_version": CHECKPOINT_VERSION, "recipe": self._recipe, **vars(checkpoint)}, file)
        # Files of later steps are damaged ones that `latest` passed over, and must not push this one out.
        sound = [p for p in _newest_first(self._folder) if int(p.stem.removeprefix("step-")) <= checkpoint.step]
        for path in set(self._folder.iterdir()).difference(sound[: keep or self._keep]):
            path.unlink()

    def latest(self) -> Checkpoint | None:
        for path, saved in _readable(self._folder):
            earlier = with_raised_limit(saved["recipe"], self._recipe, self._limit)
            if changed := [name for name, value in earlier.items() if self._recipe.get(name) != value]:
                raise StageError(
                    f"{path} belongs to a run with another {', '.join(changed)}. "
                    f"Use another output folder, or delete {self._folder} to start again."
                )
            return Checkpoint(saved["step"], saved["totals"], saved["learner"], saved["method"], saved["unlogged"])
        return None

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def newest_step(output_dir: Path) -> int | None:
    """Of the newest checkpoint that is not damaged, whichever run it belongs to."""
    return next((saved["step"] for _, saved in _readable(output_dir / _FOLDER)), None)


def _readable(folder: Path) -> Iterator[tuple[Path, State]]:
    for path in _newest_first(folder):
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            print(f"Passing over the damaged checkpoint {path}", flush=True)
            continue
        if saved["schema_version"] > CHECKPOINT_VERSION:
            raise StageError(f"{path} was written by a newer release. Upgrade, or delete {folder}.")
        yield path, saved


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.pt"), reverse=True)
