"""Hydra's override grammar: `key=value`, `+key=value`, `~key`, and sweeps such as `key=a,b`."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.errors import HydraException

from orchestrator.errors import UsageError

MOST_TRIALS = 100_000


@dataclass(frozen=True)
class Override:
    key: str
    values: tuple[Any, ...]
    """One value, unless this is an axis. For an interval, its two ends."""
    source: str
    """Where the user wrote it."""
    is_axis: bool = False
    adds: bool = False
    deletes: bool = False
    spacing: Literal["listed", "ordered", "linear", "log"] = "listed"
    """A range is ordered, and an interval linear or log."""

    @property
    def value(self) -> Any:
        return self.values[0]

    @property
    def is_interval(self) -> bool:
        return self.spacing in ("linear", "log")


def parse_override(text: str, options: Callable[[str], list[str]], source: str | None = None) -> Override:
    """`options` lists a config group, for `glob(...)`."""
    source = source or text
    key, equals, value = text.partition("=")
    if not equals and not key.startswith("~"):
        raise UsageError(f"{text!r} is not an override. Write KEY=VALUE.")
    try:
        parsed = OverridesParser.create().parse_override(text)
    except HydraException as error:
        if not _is_plain_text(key, value):
            reason = str(error).splitlines()[0]
            raise UsageError(f"{source}: {reason}. To pass it as text, quote it: \"{key}='...'\"") from None
        return Override(key.lstrip("+"), (value,), source, adds=key.startswith("+"))
    if parsed.is_sweep_override() and _is_sentence(value):
        raise UsageError(
            f"{source}: this reads as several values, split at the commas. For one text, write \"{key}='...'\"; "
            "for an axis, leave out the spaces after the commas."
        )
    override = Override(
        parsed.key_or_group,
        _sweep_values(parsed, options, source) if parsed.is_sweep_override() else (parsed.value(),),
        source,
        is_axis=parsed.is_sweep_override(),
        adds=parsed.is_add() or parsed.is_force_add(),
        deletes=parsed.is_delete(),
    )
    if isinstance(sweep := parsed.value(), IntervalSweep):
        return replace(override, spacing="log" if "log" in sweep.tags else "linear")
    return replace(override, spacing="ordered") if parsed.is_range_sweep() else override


def _is_sentence(value: str) -> bool:
    has_words = any(" " in part.strip() for part in value.split(","))
    return ", " in value and has_words and not any(character in value for character in "[{('\"")


def _is_plain_text(key: str, value: str) -> bool:
    """Hydra rejects much ordinary text (accents, apostrophes, `=`) that can only have been meant as text."""
    looks_like_grammar = value.startswith(("[", "'", '"')) or (value.partition("(")[0].isidentifier() and "(" in value)
    return key.lstrip("+").replace(".", "_").replace("-", "_").isidentifier() and not looks_like_grammar


def _sweep_values(parsed: HydraOverride, options: Callable[[str], list[str]], source: str) -> tuple[Any, ...]:
    if isinstance(interval := parsed.value(), IntervalSweep):
        low, high = cast(float, interval.start), cast(float, interval.end)
        if not -math.inf < low < high < math.inf:
            raise UsageError(f"{source}: an interval goes from a number to a higher one.")
        if "log" in interval.tags and low <= 0:
            raise UsageError(f"{source}: an interval on a log scale must start above 0.")
        return low, high
    if isinstance(glob := parsed.value(), Glob):
        return tuple(glob.filter(options(parsed.key_or_group)))
    try:
        values = list(itertools.islice(parsed.sweep_iterator(), MOST_TRIALS + 1))
    except (ValueError, ArithmeticError, HydraException) as error:
        raise UsageError(f"{source}: {error}") from None
    if parsed.is_range_sweep():
        # range(0.1,0.5,0.1) would otherwise hold 0.30000000000000004, and not share with a listed 0.3.
        values = [float(f"{value:.12g}") if isinstance(value, float) else value for value in values]
    return tuple(HydraOverride._convert_value(value) for value in values)
