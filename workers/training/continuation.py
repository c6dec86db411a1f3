"""What becomes of a finished run in the output folder: it stands, it is continued, or it is replaced.

Each function may be killed anywhere, and the next attempt finishes its work.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from workers.models.artifact import RECORD, WEIGHTS_FOLDERS
from workers.stage.files import JsonObject, read_log, result_if_any, write_jsonl, write_result
from workers.training.metrics_log import forget_run_id, run_id

if TYPE_CHECKING:  # A stage reopens its folder before it imports torch.
    from workers.training.checkpoints import Checkpoint, Checkpoints
    from workers.training.method import Method
    from workers.training.settings import TrainingSettings

_RESULT, _REOPENED, _AFRESH = "result.json", ".shorter-result.json", ".started-afresh"
_WRITTEN_AT_THE_END = (RECORD, "report.json", "run.json")


def reopen(settings: "TrainingSettings") -> None:
    """Leave a shorter run's folder as an interrupted run would. Call it first, so that no failure leaves its result."""
    folder, growth, wanted = settings.output_dir, settings.growth, settings.keyed_values()
    result = result_if_any(folder)
    earlier = {name: value for name, value in result.get("recipe", {}).items() if name in wanted}
    may_spend_more = growth.with_raised_limit(earlier, wanted) != earlier
    was_cut_short = may_spend_more and growth.is_limit_stop(result.get("stop_reason"))
    if growth.differences(earlier, wanted) or not (was_cut_short or growth.raised_lengths(earlier, wanted)):
        return
    # Several runs may go on from one, so each has its own id. All its rows carry it, to be read as one curve.
    path, own = folder / "metrics.jsonl", {"run_id": run_id(folder)}
    write_jsonl(path, (row | own for row in read_log(path)))
    weights = WEIGHTS_FOLDERS["full" if result["recipe"].get("tuning") == "full" else "adapter"]
    _remove(folder, weights, *_WRITTEN_AT_THE_END, _AFRESH)
    (folder / _RESULT).replace(folder / _REOPENED)


def keep_if_finished(settings: "TrainingSettings", recipe: JsonObject) -> bool:
    """Whether the folder holds this run's result. That of a run which never reached its lower limit is this run's."""
    folder = settings.output_dir
    earlier = result_if_any(folder)
    if settings.growth.with_raised_limit(earlier.get("recipe", {}), recipe) != recipe:
        return False
    if earlier["recipe"] != recipe:
        earlier.pop("started_afresh", None)
        write_result(folder, earlier | {"recipe": recipe})
    _tidy(folder)
    return True


def find_start(settings: "TrainingSettings", recipe: JsonObject, checkpoints: "Checkpoints") -> "Checkpoint | None":
    """The checkpoint to resume from, if there is one. It writes nothing, so every rank may ask."""
    from workers.training.checkpoints import ForeignCheckpoint

    folder = settings.output_dir
    if _holds_shorter_run(settings, recipe):
        with suppress(ForeignCheckpoint):
            return checkpoints.latest()
        return None
    other = result_if_any(folder) or _reopened(folder)
    # Another finished run is replaced, unless its checkpoint is all there is to show for a limit that was spent.
    return None if other and not settings.growth.is_limit_stop(other.get("stop_reason")) else checkpoints.latest()


def begin(settings: "TrainingSettings", recipe: JsonObject, method: "Method", start: "Checkpoint | None") -> None:
    """Remove the result of the folder's earlier run. Call it once the checkpoints after `start` are gone."""
    folder = settings.output_dir
    if _holds_shorter_run(settings, recipe):
        if start:
            print(f"Going on from the shorter run in {folder}", flush=True)
        else:
            is_longer = settings.growth.raised_lengths(_reopened(folder)["recipe"], recipe)
            why = (is_longer and settings.growth.obstacle) or "It left no checkpoint to go on from."
            print(f"Training afresh, although {folder} held a shorter run. {why}", flush=True)
            method.discard_shorter_run()
            _remove(folder, "metrics.jsonl", "tensorboard")
            (folder / _AFRESH).touch()
    _remove(folder, _RESULT, _REOPENED)


def started_afresh(folder: Path) -> bool:
    """Whether the run under way found a shorter one that it could not go on from."""
    return (folder / _AFRESH).exists()


def finish(folder: Path, result: JsonObject) -> None:
    write_result(folder, result | ({"started_afresh": True} if started_afresh(folder) else {}))
    _tidy(folder)


def _holds_shorter_run(settings: "TrainingSettings", recipe: JsonObject) -> bool:
    """Whether the run that `reopen` set aside also has this model and data. It compared only the settings."""
    earlier = _reopened(settings.output_dir)
    return bool(earlier) and not settings.growth.differences(earlier["recipe"], recipe)


def _reopened(folder: Path) -> JsonObject:
    return dict(json.loads(path.read_bytes())) if (path := folder / _REOPENED).exists() else {}


def _tidy(folder: Path) -> None:
    _remove(folder, _AFRESH)
    forget_run_id(folder)


def _remove(folder: Path, *names: str) -> None:
    for path in (folder / name for name in names):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
