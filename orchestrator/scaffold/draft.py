"""The parts of a sweep file for a script, the guesses that every kind of script shares, and the file's text."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.scaffold.source import Source

UNSET = "???"
_COMMENT_COLUMN = 32
_YAML_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
_RATE = re.compile(r"(.*[._-])?(lr|learning[_-]?rate)", re.IGNORECASE)
_LOWER = re.compile(r"loss|error|perplexity|regret|cost|(?<![a-z])(err|ppl|r?mse|mae|nll|[wc]er|fid)(?![a-z])")
_HIGHER = re.compile(
    r"accuracy|score|reward|precision|recall|bleu|rouge|(?<![a-z])(acc|f1|auc|r2|m?iou|mrr|ndcg)(?![a-z])"
)
# These turn a figure round, or may: accuracy_drop, error_free_rate.
_TURNED = re.compile(r"^(-|1(\.0)? ?-|neg)|drop(?!out)|free|less|gap|diff(?![ui])|delta|reduc|decrease|degrad")
# These turn round only a figure that should fall: loss_improvement, but not accuracy_gain.
_BETTERED = re.compile(r"improv|(?<![a-z])gain")
_HELD_OUT = re.compile(r"val|dev")

Commented = tuple[Any, str]


class Written(str):
    """Text that goes into the file as it is, interpolations included."""


@dataclass
class Draft:
    settings: dict[str, Commented] = field(default_factory=dict)
    params: dict[str, Commented] = field(default_factory=dict)
    ideas: dict[str, Any] = field(default_factory=dict)
    """Further axes, which are written as comments."""
    sweep: dict[str, Commented] = field(default_factory=dict)
    words: list[str] = field(default_factory=list)
    """Those that follow the script in `cmd`."""
    fields: dict[str, Commented] = field(default_factory=dict)
    args: dict[str, Commented] = field(default_factory=dict)
    args_comment: str = ""
    notes: list[str] = field(default_factory=list)

    def unset(self) -> list[str]:
        return [key for key, (value, _) in (*self.settings.items(), *self.args.items()) if value == UNSET]

    def vary(self, key: str, default: float) -> None:
        self.params[key] = [float(f"{default * 0.3:.2g}"), default, float(f"{default * 3:.2g}")], "each is a trial"
        self.notes.append(f"It tries {key} at {default:g}, and at about a third and three times that.")

    def rank_by(self, metric: str, what: str, goal: str | None) -> None:
        self.sweep |= {"metric": (metric, what), "goal": (goal or "min", "" if goal else "a guess; or max")}
        doubt = "" if goal else " That is a guess: if higher is better, write `goal: max`."
        self.notes.append(f"Trials are ranked by {what}, {'highest' if goal == 'max' else 'lowest'} first.{doubt}")

    def text(self, source: Source) -> str:
        lines = [*_lines(self.settings, 0), ""] if self.settings else []
        lines += ["sweep:", "  params:", *_lines(self.params, 2)]
        lines += [f"    # {_yaml(key)}: {_yaml(values)}" for key, values in self.ideas.items()]
        lines += [*_lines(self.sweep, 1), "", "stages:", f"  {_yaml(source.stage)}:"]
        lines += _lines({"cmd": ([*source.command(), *self.words], ""), **self.fields}, 2)
        lines += ["    args:", *_lines(self.args, 3)] if self.args else []
        lines += [f"      # {' '.join(self.args_comment.split())}"] if self.args_comment else []
        return "\n".join([*lines, ""])


def knob_among(values: Mapping[str, Any], *, rates_only: bool = False) -> str | None:
    """The setting that is most worth trying: a learning rate, or else any other positive float."""
    floats = [key for key, value in values.items() if isinstance(value, float) and 0 < value < 1e30]
    rates = sorted(filter(_RATE.fullmatch, floats), key=lambda key: len(key.rpartition(".")[2].split("_")) > 1)
    rates.sort(key=lambda key: bool(re.search(r"min|max|final|end|warm", key)))
    return next(iter(rates if rates or rates_only else floats), None)


def goal_of(name: str) -> str | None:
    """None if the name does not say."""
    is_lower, is_higher = (bool(pattern.search(name.lower())) for pattern in (_LOWER, _HIGHER))
    is_turned = _TURNED.search(name.lower()) or (is_lower and _BETTERED.search(name.lower()))
    return None if is_lower == is_higher or is_turned else "min" if is_lower else "max"


def metric_among(keys: Iterable[str]) -> str | None:
    """Held-out figures come first, and test figures last, since they should choose nothing."""
    return min(keys, key=lambda key: (not goal_of(key), "test" in key, not _HELD_OUT.search(key)), default=None)


def _lines(entries: Mapping[str, Commented], depth: int) -> Iterator[str]:
    for key, (value, comment) in entries.items():
        line = f"{'  ' * depth}{_yaml(key)}: {_yaml(value)}"
        yield f"{line:{_COMMENT_COLUMN}}  # {' '.join(comment.split())}" if comment else line


def _yaml(value: Any) -> str:
    """The user's text stays text: no number, flag or interpolation."""
    if isinstance(value, list):
        return f"[{', '.join(json.dumps(item) if isinstance(item, Written) else _yaml(item) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_yaml(key)}: {_yaml(item)}' for key, item in value.items())}}}"
    if not isinstance(value, str):
        return json.dumps(value)
    is_plain = re.fullmatch(r"(--|\+*)[A-Za-z_/][\w./-]*", value, re.ASCII) and value.lower() not in _YAML_WORDS
    if is_plain or isinstance(value, Written) or value == UNSET:
        return value
    return json.dumps(re.sub(r"(\\*)\$\{", r"\1\1\\${", value), ensure_ascii=False)
