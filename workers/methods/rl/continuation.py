"""Reopens the folder of a run that its cost limit stopped, for the same run with a higher limit."""

import shutil
from pathlib import Path

from workers.envs.registry import Resources
from workers.methods.rl.settings import RlSettings
from workers.models.artifact import RECORD, WEIGHTS_FOLDERS
from workers.stage.files import read_log, result_if_any, write_jsonl
from workers.training.metrics_log import run_id
from workers.training.recipe import with_raised_limit

STARTED_AFRESH = (
    "RL started afresh and paid for its calls again: the run with a lower limit left no checkpoint to go on from. "
    "That run's spending does not count towards this limit."
)


def reopen_if_limit_raised(settings: RlSettings, resources: Resources) -> None:
    """Leave the folder as an interrupted run would. Call it first, so that no failure leaves the old result behind."""
    folder, wanted = settings.output_dir, settings.keyed_values()
    result = result_if_any(folder)
    earlier = {name: result.get("recipe", {}).get(name) for name in wanted}
    is_raised = earlier != wanted and with_raised_limit(earlier, wanted, resources.limit_setting) == wanted
    if not (is_raised and resources.is_stop_reason(result.get("stop_reason"))):
        return

    from workers.training.checkpoints import newest_step

    stale = [WEIGHTS_FOLDERS["adapter"], RECORD, "report.json", "run.json"]
    if newest_step(folder) == result["steps"]:
        print(f"Going on with a higher {resources.limit_setting}. What was spent counts towards it.", flush=True)
        # Several runs may go on from one, so each has its own id. All its rows carry it, to be read as one curve.
        path, own = folder / "metrics.jsonl", {"run_id": run_id(folder)}
        write_jsonl(path, (row | own for row in read_log(path)))
    else:
        print(STARTED_AFRESH, flush=True)
        resources.set_aside()
        stale += ["checkpoints", "metrics.jsonl", "rollouts", "tensorboard"]
    # The result goes last, so that the next attempt finishes this after a kill.
    for name in (*stale, "result.json"):
        _remove(folder / name)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
