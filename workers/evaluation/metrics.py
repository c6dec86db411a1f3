"""From predictions to metrics, and from metrics to text. An unscored problem is counted, and is in no mean."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Literal, TypedDict

from workers.evaluation.intervals import Interval, paired_interval, student_interval, wilson_interval
from workers.evaluation.predictions import Prediction
from workers.stage.files import JsonObject

PrimaryMetric = Literal["accuracy", "mean_reward", "loss"]
"""What policies are compared by. Results store it as `measure`."""
IntervalOf = Callable[[Sequence[float]], Interval | None]

LABELS = {
    "accuracy": "accuracy",
    "mean_reward": "mean reward",
    "loss": "loss",
    "validity": "valid",
    "truncation_rate": "cut off",
    "avg@k": "avg@k",
    "pass@k": "pass@k",
}
GAIN_LABELS = {"accuracy": "gain in accuracy", "mean_reward": "gain in mean reward", "loss": "fall in loss"}

_FIELDS: dict[PrimaryMetric, Literal["correct", "reward", "loss"]] = {
    "accuracy": "correct",
    "mean_reward": "reward",
    "loss": "loss",
}
# From this share of cut-off replies on, a score is shown with a warning.
_NOTABLE_TRUNCATION = 0.2


class Gain(TypedDict):
    gain: float | None
    interval: Interval | None
    problems: int


def split_metrics(rows: Sequence[Prediction]) -> JsonObject:
    """The same keys for rows of replies and for rows of losses, with null for what does not apply."""
    replied = with_replies(rows)
    truncated = sum(row["truncated"] for row in replied)
    accuracies = by_problem(rows, "accuracy").values()
    return {
        **_estimate("accuracy", accuracies, wilson_interval),
        **_estimate("mean_reward", by_problem(rows, "mean_reward").values(), _reward_interval(rows)),
        **_estimate("validity", _validity(replied), wilson_interval),
        **_estimate("loss", _token_weighted_losses(rows), student_interval),
        "truncation_rate": truncated / len(replied) if replied else None,
        "problems": len({row["id"] for row in rows}),
        "unscored": sum(row.get("reward") is None and row.get("loss") is None for row in rows),
        "unjudged": len({row["id"] for row in rows}) - len(accuracies) if accuracies or replied else 0,
        "too_long": sum(row["too_long"] for row in rows),
        "truncated": truncated,
    }


def sampled_metrics(rows: Sequence[Prediction]) -> JsonObject:
    """`rows` holds k samples of each problem."""
    accuracies = by_problem(rows, "accuracy").values()
    return {
        **_estimate("sampled_accuracy", accuracies, wilson_interval),
        **_estimate("avg@k", by_problem(rows, "mean_reward").values(), _reward_interval(rows)),
        **_estimate("pass@k", [share > 0 for share in accuracies], wilson_interval),
        "sampled_problems": len({row["id"] for row in rows}),
    }


def truncation_note(rows: Sequence[Prediction], max_tokens: int) -> str | None:
    replied = with_replies(rows)
    truncated = sum(row["truncated"] for row in replied)
    if not truncated or truncated < _NOTABLE_TRUNCATION * len(replied):
        return None
    return (
        f"{truncated} of {len(replied)} replies were cut off at the limit of {max_tokens} tokens, "
        "so the score shows whether the model answers briefly as much as what it knows"
    )


def with_replies(rows: Sequence[Prediction]) -> list[Prediction]:
    return [row for row in rows if row.get("reply") is not None]


def primary_metric(rows: Sequence[Prediction]) -> PrimaryMetric:
    """Accuracy where anything judges the replies, else the reward, else the loss."""
    return next((name for name in _FIELDS if by_problem(rows, name)), "accuracy")


def by_problem(rows: Sequence[Prediction], metric: PrimaryMetric) -> dict[str, float]:
    """The mean over each problem's rows. Those that could not be scored are left out."""
    values = defaultdict(list)
    for row in rows:
        if (value := row.get(_FIELDS[metric])) is not None:
            values[row["id"]].append(value)
    return {problem: fmean(own) for problem, own in values.items()}


def paired_gain(before: Sequence[Prediction], after: Sequence[Prediction], metric: PrimaryMetric) -> Gain:
    """How much better `after` is, on the problems that were scored for both. A fall in loss is a gain."""
    old, new = by_problem(before, metric), by_problem(after, metric)
    if metric == "loss":
        old, new = new, old
    shared = [problem for problem in old if problem in new]
    interval = paired_interval([old[problem] for problem in shared], [new[problem] for problem in shared])
    if interval and metric == "accuracy":
        interval = [max(-1.0, interval[0]), min(1.0, interval[1])]
    gain = fmean(new[problem] - old[problem] for problem in shared) if shared else None
    return {"gain": gain, "interval": interval, "problems": len(shared)}


def _estimate(name: str, values: Collection[float], interval: IntervalOf) -> dict[str, float | Interval | None]:
    return {name: fmean(values) if values else None, f"{name}_interval": interval(list(values))}


def _reward_interval(rows: Sequence[Prediction]) -> IntervalOf:
    return wilson_interval if {row.get("reward") for row in rows} <= {0, 1, None} else student_interval


def _validity(replied: Sequence[Prediction]) -> list[float]:
    """A reply that was cut off is not valid, whatever its beginning looks like."""
    valid = defaultdict(list)
    for row in replied:
        valid[row["id"]].append(row["valid"] and not row["truncated"])
    return [fmean(own) for own in valid.values()]


def _token_weighted_losses(rows: Sequence[Prediction]) -> list[float]:
    """One value a problem, whose mean is the loss for a token and whose spread gives that ratio's error."""
    scored = [(loss, row["tokens"]) for row in rows if (loss := row.get("loss")) is not None]
    if not scored:
        return []
    losses, counts = zip(*scored, strict=True)
    overall, typical = fmean(losses, counts), fmean(counts)
    return [overall + (loss - overall) * tokens / typical for loss, tokens in scored]


def format_number(value: float | None, interval: Sequence[float] | None = None, *, signed: bool = False) -> str:
    if value is None:
        return "n/a"
    form = "+.3f" if signed else ".3f"
    return f"{value:{form}}" + (f" [{interval[0]:{form}}, {interval[1]:{form}}]" if interval else "")


def format_metric(metrics: JsonObject, name: str, *, signed: bool = False) -> str:
    return format_number(metrics.get(name), metrics.get(f"{name}_interval"), signed=signed)


def format_gain(gain: Gain) -> str:
    return format_number(gain["gain"], gain["interval"], signed=True)


def metrics_line(metrics: JsonObject) -> str:
    shown = [f"{label} {format_metric(metrics, n)}" for n, label in LABELS.items() if metrics.get(n) is not None]
    return ", ".join(shown) + (f". {metrics['note']}" if metrics.get("note") else "")


def metrics_table(policies: Mapping[str, JsonObject]) -> str:
    """A row for each policy, and under the table what must be known to read it."""
    names = [name for name in LABELS if any(own.get(name) is not None for own in policies.values())]
    rows = [[policy, own["problems"], *(format_metric(own, n) for n in names)] for policy, own in policies.items()]
    notes = [f"**{policy}:** {own['note']}." for policy, own in policies.items() if own.get("note")]
    return "\n\n".join([markdown_table(["policy", "problems", *(LABELS[name] for name in names)], rows), *notes])


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = [[" ".join(str(value).split()).replace("|", "\\|") for value in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
