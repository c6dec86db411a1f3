"""Reads the file of trials that the orchestrator gives a sweep's last stages."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

from workers.models.artifact import METHODS, Origin, method_label, methods_behind, read_artifact
from workers.models.tuning import Tuning
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, result_if_any

DRY_RUNS = ("smoke", "rehearsal")
"""The budgets that only try the pipeline out."""


class TrialStage(TypedDict):
    path: str | None
    """None unless it succeeded."""
    result: JsonObject | None
    """Without its large values."""
    args: NotRequired[list[str] | None]
    """Its command."""


class Trial(TypedDict):
    id: str
    params: JsonObject
    model_id: str | None
    state: str
    metric: float | None
    rank: int | None
    stages: dict[str, TrialStage]


@dataclass(frozen=True)
class Standings:
    sweep: str
    metric: str | None
    trials: list[Trial]
    best: Trial
    budget: str | None = None
    """The name of the best trial's."""

    @property
    def is_dry_run(self) -> bool:
        return self.budget in DRY_RUNS

    def folder(self, stage: str) -> Path | None:
        """The best trial's. None for a stage that is switched off."""
        own = self.best["stages"].get(stage)
        return Path(path) if own and (path := own.get("path")) else None

    def result(self, stage: str) -> JsonObject:
        """The best trial's, whole. Empty for a stage that is switched off, or whose own command writes none."""
        return result_if_any(folder) if (folder := self.folder(stage)) else {}

    @functools.cached_property
    def lineage(self) -> list[str]:
        """The training methods that made the best trial's final model, in order."""
        lineages = [methods_behind(self.folder(stage), stage) for stage in METHODS if stage in self.best["stages"]]
        return max(lineages, key=len, default=list(METHODS)[:1])

    @functools.cached_property
    def origins(self) -> tuple[Origin, ...]:
        """The inits behind that model, oldest first. The last is the best trial's own."""
        folder = self.folder(self.lineage[-1])
        return read_artifact(folder).origins if folder else ()

    @functools.cached_property
    def tuning(self) -> Tuning:
        """How that model was trained. LoRA is not recorded."""
        tuning: Tuning = self.result(self.lineage[-1]).get("recipe", {}).get("tuning", "lora")
        return tuning

    @property
    def base_name(self) -> str:
        """Of a local folder, only its last name, and the one before where that is just `model`."""
        name = str(self.result("fetch").get("model") or self.best["model_id"])
        return name if not self.has_local_base else _last_names(Path(name))

    @property
    def has_local_base(self) -> bool:
        fetched = self.result("fetch")
        return fetched.get("source") == "folder" or ("init" in fetched and Path(fetched.get("model", "")).is_dir())

    def label(self, method: str) -> str:
        return method_label(method, self.result(method))


def read_standings(path: Path) -> Standings:
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        best = next(trial for trial in document["trials"] if trial["id"] == document["best"])
        return Standings(document["sweep"], document["metric"], document["trials"], best, document.get("budget"))
    except (OSError, ValueError, KeyError, TypeError, StopIteration):
        raise StageError(f"{path} is not a sweep's file of trials with a best one. Pass ${{trials:}}.") from None


def _last_names(folder: Path) -> str:
    return f"{folder.parent.name}/model".lstrip("/") if folder.name == "model" else folder.name
