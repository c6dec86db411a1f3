"""Figures with their intervals, as table cells."""

from typing import Any, NamedTuple

from orchestrator.report.blocks import Cell
from orchestrator.report.words import finite, number, text
from orchestrator.store.documents import Json
from orchestrator.store.figures import figure_at


class Score(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None
    trials: int = 0
    """How many it is the mean of. The interval is then one standard deviation to each side."""


def score_at(result: Any, figure: str) -> Score | None:
    """A figure's interval is the pair under `FIGURE_interval`."""
    if (value := finite(figure_at(result, figure))) is None:
        return None
    ends = figure_at(result, f"{figure}_interval")
    if isinstance(ends, list) and len(ends) == 2 and None not in map(finite, ends) and ends[0] <= ends[1]:
        return Score(value, (ends[0], ends[1]))
    return Score(value)


def caveat_of(result: Json | None, figure: str) -> str:
    """What an evaluation says must be read with its score."""
    note = (result or {}).get("validation_note" if figure.startswith("validation_") else "note")
    return text(note, 400) if isinstance(note, str) else ""


def score_cells(scores: list[Score | None]) -> list[Cell]:
    """One column, whose bars share a scale and whose numbers line up."""
    ends = [end for score in scores if score for end in (score.value, *(score.interval or ()))]
    low, high = min(ends, default=0), max(ends, default=0)

    values = {score.value for score in scores if score}
    decimals = 3 if len({round(value, 3) for value in values}) == len(values) else 4
    alike = 0.1 <= max(abs(low), abs(high)) < 10 and all(value == 0 or abs(value) >= 0.01 for value in values)

    def written(value: float) -> str:
        return f"{value:.{decimals}f}" if alike else number(value)

    def cell(score: Score) -> Cell:
        left, right = score.interval or (score.value, score.value)
        places = [round(100 * (x - low) / (high - low), 1) for x in (left, score.value, right) if low < high]
        bar = (places[0], places[1], places[2]) if places else None
        detail = f"[{written(left)}, {written(right)}]" if score.interval else ""
        if score.trials:
            detail = (f"± {written((right - left) / 2)}, " if score.interval else "") + f"n = {score.trials}"
        return Cell(written(score.value), score.value, "score", detail, bar)

    return [cell(score) if score else Cell("") for score in scores]
