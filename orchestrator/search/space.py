"""The settings that a search may choose."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from orchestrator.plan.overrides import MOST_TRIALS, Override
from orchestrator.plan.plan import Params
from orchestrator.plan.trials import combinations, params_text

_STEPS_AN_INTERVAL = 100
_INFINITIES = {"Infinity": math.inf, "-Infinity": -math.inf}  # JSON has none, so records hold them as text.


class Space:
    """A suggestion sets the searched axes. It is run once for each value of the axes that are averaged over."""

    def __init__(self, axes: Sequence[Override], average_over: Collection[str]) -> None:
        self.searched = [axis for axis in axes if axis.key not in average_over]
        self._repeats = list(combinations([axis for axis in axes if axis.key in average_over]))
        self._keys = [axis.key for axis in axes]

    def trials_of(self, suggestion: Params) -> list[Params]:
        return [{key: (suggestion | repeat)[key] for key in self._keys} for repeat in self._repeats]

    def suggestion_of(self, trial: Params) -> Params:
        return {axis.key: trial[axis.key] for axis in self.searched}

    def suggestions_among(self, trials: Iterable[Params]) -> list[Params]:
        """Those of earlier trials that lie in this space, each once."""
        trials = ({key: _INFINITIES.get(str(value), value) for key, value in trial.items()} for trial in trials)
        inside = (t for t in trials if all(axis.key in t and _holds(axis, t[axis.key]) for axis in self.searched))
        ours = (self.suggestion_of(trial) for trial in inside if set(trial) <= set(self._keys))
        return list({params_text(suggestion): suggestion for suggestion in ours}.values())

    def extremes(self, suggestion: Params) -> Iterator[Params]:
        """The suggestion with one axis changed: to each of its choices, or to each of its ends."""
        for axis in self.searched:
            for value in axis.values if axis.spacing == "listed" else (axis.values[0], axis.values[-1]):
                yield {**suggestion, axis.key: value}

    def everything(self) -> Iterator[Params] | None:
        """None if an axis is continuous, or there is more than any search could try."""
        values, keys = [_countable(axis) for axis in self.searched], [axis.key for axis in self.searched]
        if not 0 < math.prod(map(len, values)) <= MOST_TRIALS:
            return None
        return (dict(zip(keys, point, strict=True)) for point in itertools.product(*values))


def rounded(axis: Override, value: float) -> float:
    """Few digits, since the value goes into the trial's id, but enough for a hundred steps over the interval."""
    low, high = axis.values
    step = (value * min(math.log(high / low), 1) if axis.spacing == "log" else high - low) / _STEPS_AN_INTERVAL
    return float(min(max(round(value, -math.floor(math.log10(step))), low), high))


def position(axis: Override, value: Any) -> int | None:
    """The value's index among the axis's values, where 1 is neither 1.0 nor true."""
    return next((n for n, ours in enumerate(axis.values) if ours == value and type(ours) is type(value)), None)


def _holds(axis: Override, value: Any) -> bool:
    if not axis.is_interval:
        return position(axis, value) is not None
    low, high = axis.values
    return type(value) in (int, type(low)) and low <= value <= high


def _countable(axis: Override) -> Sequence[Any]:
    if not axis.is_interval:
        return axis.values
    return range(axis.values[0], axis.values[1] + 1) if isinstance(axis.values[0], int) else ()
