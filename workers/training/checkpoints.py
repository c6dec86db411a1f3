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

CHECKPOINT_VERSION = 2
"""Version 2 may keep the learner's state in a file for each rank. Any other checkpoint is still written as 1."""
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
        version = CHECKPOINT_VERSION if "shards" in checkpoint.learner else 1
        with replacing_bytes(self._path(checkpoint.step)) as file:
            torch.save({"schema_version": version, **run, **vars(checkpoint)}, file)
        paths = _newest_first(self._folder)
        kept = paths[: keep or self._settings.keep_checkpoints] + [p for p in paths if _step(p) == self.branch_step]
        kept += _shard_paths(self._path(checkpoint.step), checkpoint.learner.get("shards", 0))
        earlier = {_step(path) for path in kept} - {checkpoint.step}
        kept += [path for path in self._folder.glob("step-*.pt") if _step(path) in earlier]
        # Also a killed save's partial files. Not NFS's name for a deleted file that is still mapped: that would fail.
        for path in set(self._folder.glob("*step-*")).difference(kept):
            path.unlink()

    def save_shard(self, step: int, rank: int, shards: int, learner: State) -> None:
        """Write one rank's part. The checkpoint is whole once `save` has followed, with `{"shards": N}` as learner."""
        with replacing_bytes(_shard_paths(self._path(step), shards)[rank]) as file:
            torch.save(learner, file)

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint of a state that this run passes through. A shorter run may have saved it."""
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
        """Delete the checkpoints after `start`, which would otherwise be taken for this run's newest."""
        for path in self._folder.glob("step-*.pt"):
            if start is None or _step(path) > start.step:
                path.unlink()

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}.pt"

    def _differences(self, saved: State) -> list[str]:
        growth, earlier, total = self._settings.growth, saved["recipe"], saved.get("total_steps")
        if total is None:  # An older release's, whose recipe may lack settings that came later.
            return growth.differences(earlier, self._recipe) + growth.raised_lengths(earlier, self._recipe)
        shared = total if total == self._total_steps else self._last_shared_step(total)
        has_parted = shared is None or saved["step"] > shared
        changed = growth.differences(dict.fromkeys(self._recipe) | earlier, self._recipe)
        return changed + (growth.raised_lengths(earlier, self._recipe) if has_parted else [])

    def _last_shared_step(self, total_steps: int) -> int | None:
        """The step up to which a run of so many steps equals any longer one. None if it cannot grow."""
        growth = self._settings.growth
        return steps_before_decay(self._settings, total_steps) if growth.lengths and not growth.obstacle else None


def read_checkpoint(path: Path) -> State:
    """Tensors are read from disk only as they are used, so each rank reads about its own part."""
    saved: State = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if saved["schema_version"] > CHECKPOINT_VERSION:
        raise StageError(f"{path} was written by a newer release. Upgrade, or delete {path.parent}.")
    if shards := _shard_paths(path, saved["learner"].get("shards", 0)):
        parts = [torch.load(shard, map_location="cpu", weights_only=True, mmap=True) for shard in shards]
        saved["learner"] = {"shards": parts}
    return saved


def _shard_paths(checkpoint: Path, shards: int) -> list[Path]:
    return [checkpoint.with_suffix(f".shard-{rank}-of-{shards}.pt") for rank in range(shards)]


def _readable(folder: Path) -> Iterator[tuple[Path, State]]:
    for path in _newest_first(folder):
        try:
            saved = read_checkpoint(path)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            print(f"Passing over the damaged checkpoint {path}", flush=True)
            continue
        yield path, saved


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-????????.pt"), reverse=True)


def _step(path: Path) -> int:
    return int(path.name.partition(".")[0].removeprefix("step-"))
