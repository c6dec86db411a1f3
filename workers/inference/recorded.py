"""Finds how the model in a folder was prompted: from its own record, or else from the sweep that trained it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from workers.inference.prompting import Prompting, read_prompting
from workers.models.artifact import METHODS, WEIGHTS_FOLDERS, read_artifact
from workers.publishing.prompting import prompting_of
from workers.publishing.standings import Standings, Trial, TrialStage
from workers.stage.files import JsonObject


def recorded_prompting(model: str | Path) -> Prompting | None:
    """None for a model from elsewhere, and for a folder with no record that has left its output root."""
    folder = Path(model).expanduser().absolute()
    if not folder.is_dir():
        return None
    for stage in (folder, folder.parent) if folder.name in WEIGHTS_FOLDERS.values() else (folder,):
        if found := read_prompting(stage):
            return found
        if trial := _promoted_trial(stage) or _trial_with(stage):
            return prompting_of(Standings("", None, [trial], trial))
    return None


def _promoted_trial(best: Path) -> Trial | None:
    """The trial behind a best/ that has no prompting.json, if that still lies in its sweep's folder."""
    promoted = _document(best / "trial.json").get("trial")
    for trial in _trials(best.resolve().parent) if promoted else ():
        # A later launch may have given that id to another model.
        made = (stage["path"] for name, stage in trial["stages"].items() if name in (*METHODS, "merge"))
        if trial["id"] == promoted and any(
            read_artifact(Path(path)).digest == read_artifact(best).digest for path in made if path
        ):
            return trial
    return None


def _trial_with(stage: Path) -> Trial | None:
    """Trials share stages, so the one through whose link it was named comes first, and then the latest sweep."""
    result = stage.resolve()
    if result.parent.name != "stages" or not read_artifact(result).weights:
        return None
    manifests = sorted(result.parent.parent.glob("sweeps/*/status.json"), key=lambda path: -path.stat().st_mtime)
    having = [
        ((manifest.parent.name, "trials", trial["id"]) != stage.parts[-4:-1], trial)
        for manifest in manifests
        for trial in _trials(manifest.parent)
        if any(each["path"] == str(result) for each in trial["stages"].values())
    ]
    return min(having, key=lambda pair: pair[0])[1] if having else None


def _trials(sweep: Path) -> Iterator[Trial]:
    """From its manifest, with paths that hold although the root has moved."""
    manifest, results = _document(sweep / "status.json"), sweep.parent.parent / "stages"
    for view in (manifest, manifest.get("whole_sweep") or {}):
        stages: dict[str, dict[str, TrialStage]] = {}
        for row in view.get("stages", ()):
            folder = results / Path(row["path"]).name if row["state"] == "ok" and row["path"] else None
            for trial in row["run_ids"] if folder and folder.is_dir() else ():
                stages.setdefault(trial, {})[row["stage"]] = {"path": str(folder), "result": None, "args": row["args"]}
        for trial in view.get("trials", ()):
            if "corpus" in (own := stages.get(trial["id"], {})):
                yield trial | {"stages": own}


def _document(path: Path) -> JsonObject:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
