"""What an evaluation saves, and how later stages read it."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Required, TypedDict

from workers.data.problem import Message
from workers.envs.registry import PLUGINS
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, read_jsonl, replacing_folder, result_if_any, write_result

KEY_PREFIXES = {"validation": "validation_", "test": ""}
"""What a result's keys start with, for each of the two splits that every corpus has."""
PREFERENCES = "preferences"
"""The kind of predictions that score a split's given replies."""


class Scored(TypedDict):
    logprob: float
    """The mean for a token."""
    tokens: int


class Prediction(TypedDict, total=False):
    """One saved episode. For a task with no reward, it has `loss` in place of the keys from `reply` on."""

    id: Required[str]
    """The problem's. All samples of a problem share it."""
    tokens: Required[int]
    too_long: Required[bool]
    loss: float | None
    reply: str | None
    answer: str | None
    correct: bool | None
    reward: float | None
    valid: bool
    parts: dict[str, float]
    error: str | None
    stop_reason: str
    truncated: bool
    conversation: list[Message]
    replies: dict[str, Scored]
    """Only in rows of preferences: `chosen`, `rejected` or both."""
    preference_accuracy: float | None
    """The row's part in its split's, which is the mean of these. It may lie outside 0 and 1."""


def predictions_path(folder: Path, split: str, kind: str | None = None) -> Path:
    """With no `kind`, the model's greedy replies."""
    return folder / "predictions" / (kind or "") / f"{split}.jsonl"


def read_predictions(folder: Path, split: str, kind: str | None = None) -> list[Prediction]:
    """An evaluation always has greedy rows. It may have none of another kind."""
    path = predictions_path(folder, split, kind)
    if not path.is_file() and kind is None:
        raise StageError(f"{folder} has no predictions for {split}. Name the folder of a finished evaluation.")
    return list(read_jsonl(path)) if path.is_file() else []


def read_evaluation(folder: Path) -> JsonObject:
    """The result of a finished evaluation."""
    result = result_if_any(folder)
    if "recipe" not in result or "validation_problems" not in result:
        raise StageError(f"{folder} is not the folder of a finished baselines or evaluate stage.")
    return result


def copy_evaluation(source: Path, folder: Path, recipe: JsonObject) -> None:
    """Take the predictions and the result of an evaluation, which must have been made with this recipe."""
    result = read_evaluation(source)
    if differing := [name for name, value in recipe.items() if result["recipe"].get(name) != value]:
        raise StageError(
            f"the evaluation in {source} has another {differing[0]}, so it cannot stand for this one. "
            "Launch the sweep again with these settings, or set stages.evaluate_sft.enabled=false."
        )
    with replacing_folder(folder / "predictions") as partial:
        shutil.copytree(source / "predictions", partial, dirs_exist_ok=True)
    for plugin in PLUGINS:
        result |= plugin.copied_result(result, folder)
    write_result(folder, result)
    print(f"The final model is the one that {source} measured: took its predictions")


def baseline_labels(keys: Iterable[str]) -> dict[str, str]:
    """The naive baselines among the keys of the baselines stage's result, each with its label."""
    labels = {name: f"{name} answer" if name in ("majority", "random") else plugin_label(name) for name in keys}
    return {name: label for name, label in labels.items() if label}


def plugin_label(name: str) -> str | None:
    """The label of a naive baseline that a plug-in adds."""
    return next(filter(None, (plugin.baseline_label(name) for plugin in PLUGINS)), None)
