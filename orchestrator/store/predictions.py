"""Finds, in a stage's `predictions/`, the score for each problem of which its metric is the mean."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from orchestrator.records import Json
from orchestrator.store.metrics import whole_lines

_FIELDS = ("correct", "reward", "loss", "valid", "score")
_FIELD_OF = {"accuracy": "correct", "mean_reward": "reward", "avg@k": "reward", "validity": "valid"}
# Sums of squares must stay finite.
_LARGEST = 1e100
_Rows = dict[str, list[tuple[float, float]]]
"""By problem, each row's score and its number of tokens."""


class ProblemScores(NamedTuple):
    by_problem: dict[str, float]
    file: str
    field: str


def prediction_files(folder: Path, key: str) -> list[Path]:
    """Those that the metric `key` may come from, the likeliest first. A split in its name rules out the others."""
    place = folder / "predictions" / ("sampled" if "sampled_" in key or "avg@k" in key else "")
    if key.endswith("preference_accuracy") and (place / "preferences").is_dir():
        place /= "preferences"
    paths = sorted(path for path in place.glob("*.jsonl") if path.is_file())
    words = f"_{key.replace('.', '_').replace('/', '_')}_"
    named = [path for path in paths if f"_{path.stem}_" in words]
    return named or sorted(paths, key=lambda path: (path.stem != "test", path.stem != "validation"))


def scores_behind(folder: Path, key: str, metric: float, like: ProblemScores | None = None) -> ProblemScores | None:
    """Only scores whose mean is the metric are taken: others would compare something else than the ranking does."""
    for path in prediction_files(folder, key):
        file, name = path.relative_to(folder).as_posix(), key.rpartition(".")[2].removeprefix(f"{path.stem}_")
        if like and like.file != file:
            continue
        fields = [like.field] if like else list(dict.fromkeys([key, name, _FIELD_OF.get(name, name), *_FIELDS]))
        for field, rows in _read(path, fields).items():
            if by_problem := _matching(rows, metric):
                return ProblemScores(by_problem, file, field)
    return None


def prediction_rows(path: Path) -> Iterator[tuple[str, Json]]:
    """Each whole row that has an `id`, with it."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        for line in whole_lines(file):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(row, dict) and isinstance(problem := row.get("id"), str | int):
                yield str(problem), row


def _read(path: Path, fields: list[str]) -> dict[str, _Rows]:
    found: dict[str, _Rows] = {field: defaultdict(list) for field in fields}
    for problem, row in prediction_rows(path):
        tokens = row["tokens"] if is_score(row.get("tokens")) and row["tokens"] > 0 else 1
        for field in fields:
            if is_score(row.get(field)):
                found[field][problem].append((float(row[field]), tokens))
    return {field: rows for field, rows in found.items() if rows}


def is_score(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST


def _matching(rows: _Rows, metric: float) -> dict[str, float] | None:
    """The plain mean, the mean in percent, or the mean for a token, as a loss is."""
    plain = {problem: fmean([value for value, _ in own]) for problem, own in rows.items()}
    for scale in (1, 100):
        if _rounds_to(scale * fmean(plain.values()), metric):
            return {problem: scale * value for problem, value in plain.items()}
    tokens = {problem: sum(count for _, count in own) for problem, own in rows.items()}
    overall, typical = fmean(list(plain.values()), list(tokens.values())), fmean(tokens.values())
    if _rounds_to(overall, metric):  # Their spread is then that of the ratio.
        return {problem: overall + (value - overall) * tokens[problem] / typical for problem, value in plain.items()}
    return None


def _rounds_to(mean: float, metric: float) -> bool:
    """A script may round what it reports, to three digits or two decimals at the least."""
    decimals = max(-int(Decimal(repr(metric)).as_tuple().exponent), 1 if abs(metric) >= 10 else 2)
    return math.isclose(mean, metric, rel_tol=1e-6, abs_tol=0.501 * 10.0**-decimals)
