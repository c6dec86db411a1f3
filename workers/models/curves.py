"""The training curves that led to a model, kept beside it in the form that the HTML report reads."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from workers.stage.files import FORMAT_VERSION, replacing_bytes, result_if_any, write_json

_RECORD, _FOLDER = "lineage.json", "lineage"


@dataclass(frozen=True)
class Curve:
    name: str
    metrics: Path
    steps: int | None
    """How many of its steps are in the model. None for all."""


def curves_behind(stage: Path, name: str) -> list[Curve]:
    """Oldest first, and the stage's own last. A record that is damaged costs only the curves."""
    try:
        parents = json.loads((stage / _RECORD).read_bytes())["parents"]
        curves = [Curve(str(parent["name"]), stage / parent["metrics"], parent.get("steps")) for parent in parents]
    except (OSError, ValueError, KeyError, TypeError):
        curves = []
    result = result_if_any(stage)
    curves.append(Curve(name, stage / "metrics.jsonl", result.get("kept_step", result.get("steps"))))
    # A folder from elsewhere must not have other files of this machine copied into a result.
    return [c for c in curves if c.metrics.is_file() and c.metrics.resolve().is_relative_to(stage.resolve())]


def keep_curves(curves: list[Curve], stage: Path) -> None:
    """Copies, so that they outlive their stages. Files are replaced, since a grown stage may share its old ones."""
    parents = []
    for number, curve in enumerate(curves, 1):
        path = f"{_FOLDER}/{number}.jsonl"
        with curve.metrics.open("rb") as source, replacing_bytes(stage / path) as copy:
            shutil.copyfileobj(source, copy)
        parents.append({"name": curve.name, "metrics": path, "steps": curve.steps})
    if parents:
        write_json(stage / _RECORD, {"schema_version": FORMAT_VERSION, "parents": parents})
    else:
        (stage / _RECORD).unlink(missing_ok=True)
