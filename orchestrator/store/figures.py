"""The figures in stages' results: every number and boolean, under a dotted name."""

import contextlib
import json
import math
from pathlib import Path

from orchestrator.records import Json, Manifest, StageRow
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.ranking import stages_by_trial
from orchestrator.store.receipts import Receipt, read_verdict
from orchestrator.store.trainer_state import STATE_FILE

FigureValues = dict[str, float]
# A smaller file has no value that the manifest leaves out, however it is spelt.
_SURELY_WHOLE_BYTES = 1024
# A longer list is data, such as a loss for each sample, and would be as many columns.
LONGEST_LIST = 100


def flattened(values: Json) -> Json:
    """The items of a short list are numbered from 0. As in `value_at`, the key "a.b" wins over `b` inside `a`."""
    flat: Json = {}
    for name, value in values.items():
        if isinstance(value, dict) or (isinstance(value, list) and len(value) <= LONGEST_LIST):
            inner = value if isinstance(value, dict) else {str(place): item for place, item in enumerate(value)}
            for key, leaf in flattened(inner).items():
                flat.setdefault(f"{name}.{key}", leaf)
        else:
            flat[name] = value
    return flat


def stage_figures(root: Root, stage: StageRow) -> FigureValues:
    """A stage's figures, with those inside the large values that the manifest leaves to the result file."""
    if (recorded := stage["result"]) is None:
        return {}
    flat: Json = {}
    with contextlib.suppress(OSError, ValueError, RecursionError):
        flat = flattened(recorded)
        flat |= flattened(_left_out(root, stage, recorded))
    return {name: value for name, value in flat.items() if _is_figure(value) and name != "schema_version"}


def _is_figure(value: object) -> bool:
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int) and value.bit_length() < 1024


def _left_out(root: Root, stage: StageRow, recorded: Json) -> Json:
    if stage["state"] != "ok" or not (path := _result_file(root, stage)) or path.stat().st_size < _SURELY_WHOLE_BYTES:
        return {}
    if not isinstance(whole := json.loads(path.read_bytes()), dict):
        return {}
    is_the_same = all(whole.get(name) == value for name, value in recorded.items() if isinstance(value, int | float))
    return {name: value for name, value in whole.items() if is_the_same and name not in recorded}


def _result_file(root: Root, stage: StageRow) -> Path | None:
    if not stage["path"]:
        return None
    if (usual := Path(stage["path"], "result.json")).is_file():
        return usual
    receipt = read_verdict(root, ResultId(stage["stage"], stage["key"] or "", stage["generation"] or 1))
    if not isinstance(receipt, Receipt):
        return None
    # Only a file in the result's own folder cannot have changed since.
    name = receipt.figures_source.removeprefix("${out:}/")
    return Path(stage["path"], name) if name in receipt.files and Path(name).name != STATE_FILE else None


def trial_figures(manifest: Manifest) -> dict[str, FigureValues]:
    """By trial and `STAGE.KEY`. The sweep's own stages ran for the best trial, so their figures are that trial's."""
    root, by_trial = Root(Path(manifest["root"])), stages_by_trial(manifest["stages"])
    if best := manifest["best_run_id"]:
        by_trial[best] |= {stage["stage"]: stage for stage in manifest["stages"] if stage["scope"] == "sweep"}
    trials = {trial["id"]: by_trial[trial["id"]].values() for trial in manifest["trials"]}
    distinct = {id(stage): stage for stages in trials.values() for stage in stages}
    named = {
        number: {f"{stage['stage']}.{name}": value for name, value in stage_figures(root, stage).items()}
        for number, stage in distinct.items()
    }
    return {
        trial: {name: value for stage in stages for name, value in named[id(stage)].items()}
        for trial, stages in trials.items()
    }
