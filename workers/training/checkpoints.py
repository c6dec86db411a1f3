"""What a run leaves for its next attempt, and for a longer run: its checkpoints."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from workers.stage.errors import StageError
from workers.stage.files import JsonObject, replacing_bytes
from workers.training.method import State
from workers.training.schedule import steps_before_decay

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.training.settings import TrainingSettings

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


class ForeignCheckpoint(StageError):
    """The folder's checkpoints are all of states that this run does not pass through."""


class Checkpoints:
    def __init__(self, settings: "TrainingSettings", recipe: JsonObject, total_steps: int) -> None:
        self._settings, self._recipe, self._total_steps = settings, recipe, total_steps
        self._folder = settings.output_dir / _FOLDER
        shared = self._last_shared_step(total_steps)
        self.branch_step = shared if shared != total_steps else None
        """Where a longer run parts from this one, if that is before its end. That step's checkpoint always stays."""

    def save(self, checkpoint: Checkpoint, keep: int | None = None) -> None:
        run = {"recipe": self._recipe, "total_steps": self._total_steps}
        with replacing_bytes(self._folder / f"step-{checkpoint.step:08d}.pt") as file:
            torch.save({"schema_version": CHECKPOINT_VERSION, **run, **vars(checkpoint)}, file)
        paths = _newest_first(self._folder)
        kept = paths[: keep or self._settings.keep_checkpoints] + [p for p in paths if _step(p) == self.branch_step]
        for path in set(self._folder.iterdir()).difference(kept):
            path.unlink()

    def latest(self) -> Checkpoint | None:
        """The newest that this run could have saved itself, although a shorter one may have."""
        refusals = []
        for path, saved in _readable(self._folder):
            if not (changed := self._differences(saved)):
                return Checkpoint(saved["step"], saved["totals"], saved["learner"], saved["method"], saved["unlogged"])
            refusals.append(f"{path} belongs to a run with another {', '.join(changed)}")
        if refusals:
            raise ForeignCheckpoint(
                f"{refusals[0]}. Use another output folder, or delete {self._folder} to start again."
            )
        return None

    def remove_after(self, start: Checkpoint | None) -> None:
        """Those that `latest` passed over, which would otherwise be taken for this run's newest."""
        for path in _newest_first(self._folder):
            if start is None or _step(path) > start.step:
                path.unlink()

    def _differences(self, saved: State) -> list[str]:
        growth, earlier, total = self._settings.growth, saved["recipe"], saved.get("total_steps")
        if total is None:  # An older release's, whose recipe may lack settings that came later.
            return growth.differences(earlier, self._recipe) + growth.raised_lengths(earlier, self._recipe)
        shared = total if total == self._total_steps else self._last_shared_step(total)
        has_parted = shared is None or saved["step"] > shared
        changed = growth.differences(dict.fromkeys(self._recipe) | earlier, self._recipe)
        return changed + (growth.raised_lengths(earlier, self._recipe) if has_parted else [])

    def _last_shared_step(self, total_steps: int) -> int | None:
        """Up to which a run of so many steps is the same as any longer one."""
        growth = self._settings.growth
        return steps_before_decay(self._settings, total_steps) if growth.lengths and not growth.obstacle else None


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


def _step(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))
