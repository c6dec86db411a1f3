"""Figures as text, the same in logs, tables and the model card."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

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


def number(value: float | None, interval: Sequence[float] | None = None, *, signed: bool = False) -> str:
    if value is None:
        return "n/a"
    form = "+.3f" if signed else ".3f"
    return f"{value:{form}}" + (f" [{interval[0]:{form}}, {interval[1]:{form}}]" if interval else "")


def figure(figures: Mapping[str, Any], name: str, *, signed: bool = False) -> str:
    return number(figures.get(name), figures.get(f"{name}_interval"), signed=signed)


def in_a_line(figures: Mapping[str, Any]) -> str:
    shown = [f"{label} {figure(figures, name)}" for name, label in LABELS.items() if figures.get(name) is not None]
    return ", ".join(shown) + (f". {figures['note']}" if figures.get("note") else "")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def figures_table(policies: Mapping[str, Mapping[str, Any]]) -> str:
    """A row for each policy, and under the table what must be known to read it."""
    names = [name for name in LABELS if any(figures.get(name) is not None for figures in policies.values())]
    rows = [[policy, own["problems"], *(figure(own, name) for name in names)] for policy, own in policies.items()]
    notes = [f"**{policy}:** {own['note']}." for policy, own in policies.items() if own.get("note")]
    return "\n\n".join([table(["policy", "problems", *(LABELS[name] for name in names)], rows), *notes])


def _cell(value: object) -> str:
    return " ".join(str(value).split()).replace("|", "\\|")
