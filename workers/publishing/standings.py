"""Reads the file of trials that the orchestrator gives a sweep's last stages."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from workers.stage.errors import StageError
from workers.stage.files import result_if_any

Gate = Literal["improved", "anti_hacking_passed"]
GATES: tuple[Gate, ...] = get_args(Gate)


@dataclass(frozen=True)
class Standings:
    sweep: str
    metric: str | None
    trials: list[dict[str, Any]]
    best: dict[str, Any]

    def result(self, stage: str) -> dict[str, Any]:
        """The best trial's, whole. Empty for a stage that is switched off, or whose stand-in has none."""
        path = self.best["stages"].get(stage, {}).get("path")
        return result_if_any(Path(path)) if path else {}


def read_standings(path: Path) -> Standings:
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        best = next(trial for trial in document["trials"] if trial["id"] == document["best"])
        return Standings(document["sweep"], document["metric"], document["trials"], best)
    except (OSError, ValueError, KeyError, TypeError, StopIteration):
        raise StageError(f"{path} is not a sweep's file of trials with a best one. Pass ${{trials:}}.") from None
