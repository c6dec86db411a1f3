"""The rows that an evaluation saves, and how later stages read and pair them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from workers.envs.registry import PLUGINS
from workers.evaluation.intervals import paired_interval
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, result_if_any

Row = dict[str, Any]
KEY_PREFIXES = {"validation": "validation_", "test": ""}
"""What a result's keys start with, for each of the two splits that every corpus has."""
_FIELDS = {"accuracy": "correct", "mean_reward": "reward", "loss": "loss"}


def predictions_path(folder: Path, split: str, kind: str | None = None) -> Path:
    """With no `kind`, the model's greedy replies."""
    return folder / "predictions" / (kind or "") / f"{split}.jsonl"


def read_predictions(folder: Path, split: str, kind: str | None = None) -> list[Row]:
    """An evaluation always has greedy rows. It may have none of another kind."""
    path = predictions_path(folder, split, kind)
    if not path.is_file() and kind is None:
        raise StageError(f"{folder} has no predictions for {split}. Name the folder of a finished evaluation.")
    return list(read_jsonl(path)) if path.is_file() else []


def read_evaluation(folder: Path) -> dict[str, Any]:
    result = result_if_any(folder)
    if "recipe" not in result or "validation_problems" not in result:
        raise StageError(f"{folder} is not the folder of a finished baselines or evaluate stage.")
    return result


def trivial_labels(keys: Iterable[str]) -> dict[str, str]:
    """The trivial policies among the keys of the baselines' result, each with its name in words."""
    labels = {name: f"{name} answer" if name in ("majority", "random") else plugin_label(name) for name in keys}
    return {name: label for name, label in labels.items() if label}


def plugin_label(name: str) -> str | None:
    """The name in words of a trivial policy that a plug-in adds."""
    return next(filter(None, (plugin.baseline_label(name) for plugin in PLUGINS)), None)


def leading_measure(rows: Sequence[Row]) -> str:
    """What a gain is a gain in: accuracy where anything judges the replies, else the reward, else the loss."""
    return next((name for name in _FIELDS if by_problem(rows, name)), "accuracy")


def by_problem(rows: Sequence[Row], measure: str) -> dict[str, float]:
    """The mean over each problem's rows. Those that could not be scored are left out."""
    values = defaultdict(list)
    for row in rows:
        if (value := row.get(_FIELDS[measure])) is not None:
            values[row["id"]].append(value)
    return {problem: fmean(own) for problem, own in values.items()}


def paired_gain(before: Sequence[Row], after: Sequence[Row], measure: str) -> dict[str, Any]:
    """How much better `after` is, on the problems that were scored for both. A fall in loss is a gain."""
    old, new = by_problem(before, measure), by_problem(after, measure)
    if measure == "loss":
        old, new = new, old
    shared = [problem for problem in old if problem in new]
    interval = paired_interval([old[problem] for problem in shared], [new[problem] for problem in shared])
    if interval and measure == "accuracy":
        interval = [max(-1.0, interval[0]), min(1.0, interval[1])]
    return {
        "gain": fmean(new[problem] - old[problem] for problem in shared) if shared else None,
        "interval": interval,
        "problems": len(shared),
    }
