"""From saved rows to figures. A problem that could not be scored is counted, and is in no mean."""

from collections.abc import Callable, Collection, Sequence
from statistics import fmean
from typing import Any

from workers.evaluation.intervals import Interval, share_interval, student_interval
from workers.evaluation.predictions import Row, by_problem

# From this share of cut-off replies on, a score is shown with a warning.
_NOTABLE_TRUNCATION = 0.2


def split_figures(rows: Sequence[Row]) -> dict[str, Any]:
    """The same keys for rows of replies and for rows of losses, with null for what does not apply."""
    replied = [row for row in rows if row.get("reply") is not None]
    truncated = sum(row["truncated"] for row in replied)
    return {
        **_estimate("accuracy", by_problem(rows, "accuracy").values(), share_interval),
        **_estimate("mean_reward", by_problem(rows, "mean_reward").values(), _reward_interval(rows)),
        **_estimate("validity", _validity(replied), share_interval),
        **_estimate("loss", _token_weighted_losses(rows), student_interval),
        "truncation_rate": truncated / len(replied) if replied else None,
        "problems": len({row["id"] for row in rows}),
        "unscored": sum(row.get("reward") is None and row.get("loss") is None for row in rows),
        "too_long": sum(row["too_long"] for row in rows),
        "truncated": truncated,
    }


def sampled_figures(rows: Sequence[Row]) -> dict[str, Any]:
    """`rows` holds k samples of each problem."""
    accuracies = by_problem(rows, "accuracy").values()
    return {
        **_estimate("sampled_accuracy", accuracies, share_interval),
        **_estimate("avg@k", by_problem(rows, "mean_reward").values(), _reward_interval(rows)),
        **_estimate("pass@k", [share > 0 for share in accuracies], share_interval),
        "sampled_problems": len({row["id"] for row in rows}),
    }


def truncation_note(rows: Sequence[Row], max_tokens: int) -> str | None:
    replied = [row for row in rows if row.get("reply") is not None]
    truncated = sum(row["truncated"] for row in replied)
    if not truncated or truncated < _NOTABLE_TRUNCATION * len(replied):
        return None
    return (
        f"{truncated} of {len(replied)} replies were cut off at the limit of {max_tokens} tokens, "
        "so the score shows whether the model answers briefly as much as what it knows"
    )


def _estimate(
    name: str, values: Collection[float], interval: Callable[[Sequence[float]], Interval | None]
) -> dict[str, Any]:
    return {name: fmean(values) if values else None, f"{name}_interval": interval(list(values))}


def _reward_interval(rows: Sequence[Row]) -> Callable[[Sequence[float]], Interval | None]:
    return share_interval if {row.get("reward") for row in rows} <= {0, 1, None} else student_interval


def _validity(replied: Sequence[Row]) -> list[float]:
    """A reply that was cut off is not valid, whatever its beginning looks like."""
    valid: dict[str, list[bool]] = {}
    for row in replied:
        valid.setdefault(row["id"], []).append(row["valid"] and not row["truncated"])
    return [fmean(own) for own in valid.values()]


def _token_weighted_losses(rows: Sequence[Row]) -> list[float]:
    """One value a problem, whose mean is the loss for a token and whose spread gives that ratio's error."""
    scored = [row for row in rows if row.get("loss") is not None]
    if not scored:
        return []
    tokens = [row["tokens"] for row in scored]
    overall, typical = fmean([row["loss"] for row in scored], tokens), fmean(tokens)
    return [overall + (row["loss"] - overall) * row["tokens"] / typical for row in scored]
