"""Metrics as text, the same in logs, tables and the model card."""

from collections.abc import Iterable, Mapping, Sequence

from workers.evaluation.metrics import Gain
from workers.stage.files import JsonObject

LABELS = {
    "preference_accuracy": "preference accuracy",
    "accuracy": "accuracy",
    "mean_reward": "mean reward",
    "loss": "loss",
    "validity": "valid",
    "truncation_rate": "cut off",
    "avg@k": "avg@k",
    "pass@k": "pass@k",
}
GAIN_LABELS = {
    "accuracy": "gain in accuracy",
    "mean_reward": "gain in mean reward",
    "loss": "fall in loss",
    "preference_accuracy": "gain in preference accuracy",
}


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
    return ", ".join(shown) + "".join(
        f". {note}" for name in ("note", "preference_note") if (note := metrics.get(name))
    )


def metrics_table(policies: Mapping[str, JsonObject]) -> str:
    """A row for each policy, and under the table what must be known to read it."""
    names = [name for name in LABELS if any(own.get(name) is not None for own in policies.values())]
    rows = [[policy, own["problems"], *(format_metric(own, n) for n in names)] for policy, own in policies.items()]
    notes = [f"**{policy}:** {own['note']}." for policy, own in policies.items() if own.get("note")]
    # This one is about the rows, which all policies share.
    notes += [f"**Length:** {own['preference_note']}." for own in policies.values() if own.get("preference_note")][:1]
    return "\n\n".join([markdown_table(["policy", "problems", *(LABELS[name] for name in names)], rows), *notes])


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = [[" ".join(str(value).split()).replace("|", "\\|") for value in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
