"""From predictions to metrics, with 95% intervals whose unit is always a problem, never one of its samples.

A problem that could not be scored is counted, and is in no mean.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from statistics import NormalDist, fmean, stdev
from typing import Literal, TypedDict

from workers.evaluation.predictions import Prediction
from workers.stage.files import JsonObject

PrimaryMetric = Literal["accuracy", "mean_reward", "loss", "preference_accuracy"]
"""What policies are compared by. Results store it as `measure`."""
Interval = list[float]
IntervalOf = Callable[[Sequence[float]], Interval | None]

_FIELDS: dict[PrimaryMetric, Literal["correct", "reward", "loss", "preference_accuracy"]] = {
    "accuracy": "correct",
    "mean_reward": "reward",
    "loss": "loss",
    "preference_accuracy": "preference_accuracy",
}
# From this share of cut-off replies on, a score is shown with a warning.
_NOTABLE_TRUNCATION = 0.2
_Z = NormalDist().inv_cdf(0.975)
# The fewest changes of one sign that pass a two-sided sign test: 2 / 2**6 is the first below 0.05.
_SIGN_TEST_MINIMUM = 6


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


def preference_metrics(rows: Sequence[Prediction]) -> JsonObject:
    """The values' spread gives the interval. Wilson's widens it where they hardly differ, as at an accuracy of 1."""
    values = list(by_problem(rows, "preference_accuracy").values())
    accuracy = min(1.0, max(0.0, fmean(values))) if values else None
    interval = None
    if accuracy is not None:
        ends = [*(wilson_interval([accuracy] * len(values)) or ()), *(student_interval(values) or ())]
        interval = [max(0.0, min(ends)), min(1.0, max(ends))]
    counts = {"preference_problems": len(values), "preference_unscored": len(rows) - len(values)}
    return {"preference_accuracy": accuracy, "preference_accuracy_interval": interval, **counts}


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
    if shared and metric == "preference_accuracy":  # With one unseen win and one loss, as in Bonett and Price's.
        interval = student_interval([*(new[problem] - old[problem] for problem in shared), 1, -1])
    if interval and metric in ("accuracy", "preference_accuracy"):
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


def wilson_interval(shares: Sequence[float]) -> Interval | None:
    """Wilson's, which keeps a width at 0 and at 1. For shares between the two it errs on the wide side."""
    if not shares:
        return None
    mean, weight = fmean(shares), _Z**2 / len(shares)
    centre = (mean + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
    return [max(0.0, centre - margin) if mean > 0 else 0.0, min(1.0, centre + margin) if mean < 1 else 1.0]


def paired_interval(before: Sequence[float], after: Sequence[float]) -> Interval | None:
    """Of the mean of `after` less `before`."""
    gains = [new - old for old, new in zip(before, after, strict=True)]
    interval = _bonett_price(gains) if gains and {*before, *after} <= {0, 1} else student_interval(gains)
    changes = [gain for gain in gains if gain]
    # Equal changes have no spread to measure, so only their number can show that they are not chance.
    if interval and len(changes) < _SIGN_TEST_MINIMUM and all(math.isclose(one, changes[0]) for one in changes):
        return [min(0.0, interval[0]), max(0.0, interval[1])]
    return interval


def _bonett_price(gains: Sequence[float]) -> Interval:
    """One win and one loss are added, which keeps the interval honest on few problems."""
    count = len(gains) + 2
    wins, losses = (gains.count(1) + 1) / count, (gains.count(-1) + 1) / count
    margin = _Z * math.sqrt((wins + losses - (wins - losses) ** 2) / count)
    return [max(-1.0, wins - losses - margin), min(1.0, wins - losses + margin)]


def student_interval(values: Sequence[float]) -> Interval | None:
    if len(values) < 2:
        return None
    margin = _t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return [fmean(values) - margin, fmean(values) + margin]


def _t_quantile(freedom: int) -> float:
    """Student's at 0.975: from the table where Fisher's expansion is off by more than 0.1%."""
    if freedom <= 5:
        return (12.706, 4.303, 3.182, 2.776, 2.571)[freedom - 1]
    terms = [(_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96]
    terms.append((3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384)
    return _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
