"""How far each axis moved a sweep's metric, and whether chance could have done as much."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean, variance
from typing import NamedTuple

from orchestrator.formatting import finite, setting
from orchestrator.records import Json

UNSET = "(not set)"
_SIGNIFICANCE = 0.05
_ENDS = 4
_MOST_UNBINNED = 6
_BINS = 3
_MOST_FREEDOM = 200


class Run(NamedTuple):
    params: Json
    value: float
    result: str
    """Trials that share the stage that ranks have the same, and are one run."""


class Level(NamedTuple):
    key: str
    label: str


class Noise(NamedTuple):
    deviation: float
    freedom: int


@dataclass(frozen=True)
class Effect:
    axes: tuple[str, ...]
    """Several if they only ever change together."""
    high: tuple[str, ...]
    low: tuple[str, ...]
    """The two values whose metrics lie furthest apart, with a label for each axis."""
    differences: list[float]
    """High less low, in each comparison."""
    is_beyond_chance: bool | None
    """None where nothing says how large chance is."""
    is_reversed: bool = False
    """Each value beats the other somewhere, by more than chance would give."""

    @property
    def size(self) -> float:
        return fmean(self.differences)

    @property
    def reach(self) -> float:
        """Its size, where leads in both directions do not cancel out."""
        return fmean(map(abs, self.differences)) if self.is_reversed or self.is_beyond_chance is None else self.size


@dataclass(frozen=True)
class Effects:
    effects: list[Effect]
    """The largest first."""
    entangled: dict[tuple[str, ...], list[str]]
    """The axes that never change alone, each with those that change with it in the nearest trials."""
    noise: Noise | None
    """Between the seeds of one setting."""


_Choice = tuple[Level, ...]
_Block = dict[_Choice, list[float]]
"""The metric of each run, by its values of the axes that are compared."""


def matched_effects(runs: Sequence[Run], seeds: Collection[str]) -> Effects:
    """From trials that differ in one axis alone, so that it holds for any grid, whole or not."""
    settings = _settings(runs, seeds)
    factors = _factors({axis: [level_of(params, axis) for params, _ in settings] for axis in _axes(runs, seeds)})
    noise, effects, entangled = _pooled([values for _, values in settings]), [], {}
    for axes, own in factors.items():
        others = [column for names, column in factors.items() if names != axes]
        blocks: dict[tuple[_Choice, ...], _Block] = defaultdict(dict)
        for row, (_, values) in enumerate(settings):
            blocks[tuple(column[row] for column in others)][own[row]] = values
        if compared := [block for block in blocks.values() if len(block) > 1]:
            effects.append(_effect(axes, compared, noise))
        else:
            entangled[axes] = _companions(axes, factors)
    return Effects(sorted(effects, key=lambda effect: -effect.reach), entangled, noise)


def searched_effects(runs: Sequence[Run], seeds: Collection[str]) -> Effects:
    """No two trials of a search differ in one axis alone, so groups are compared, against the scatter within them."""
    settings, effects = _settings(runs, seeds), []
    factors = _factors({axis: _binned([params for params, _ in settings], axis) for axis in _axes(runs, seeds)})
    for axes, own in factors.items():
        block: _Block = defaultdict(list)
        for choice, (_, values) in zip(own, settings, strict=True):
            block[choice].append(fmean(values))
        effects.append(_effect(axes, [block], _pooled(list(block.values()))))
    return Effects(sorted(effects, key=lambda effect: -effect.size), {}, _pooled([values for _, values in settings]))


def level_of(params: Json, axis: str) -> Level:
    if axis not in params:
        return Level("", UNSET)
    return Level(json.dumps(params[axis], sort_keys=True), setting(params[axis]))


def _axes(runs: Sequence[Run], seeds: Collection[str]) -> list[str]:
    return list(dict.fromkeys(axis for run in runs for axis in run.params if axis not in seeds))


def _settings(runs: Sequence[Run], seeds: Collection[str]) -> list[tuple[Json, list[float]]]:
    found: dict[str, tuple[Json, dict[str, float]]] = {}
    for run in runs:
        params = {axis: value for axis, value in run.params.items() if axis not in seeds}
        found.setdefault(json.dumps(params, sort_keys=True), (params, {}))[1][run.result] = run.value
    return [(params, list(values.values())) for params, values in found.values()]


def _binned(settings: list[Json], axis: str) -> list[Level]:
    """Many numbers are cut into the lowest third, the middle one and the highest."""
    numbers = sorted(params[axis] for params in settings if finite(params.get(axis)) is not None)
    levels: dict[float, Level] = {}
    if len(set(numbers)) > _MOST_UNBINNED:
        for part in range(_BINS):
            own = [
                n for n in numbers[part * len(numbers) // _BINS : (part + 1) * len(numbers) // _BINS] if n not in levels
            ]
            ends = dict.fromkeys(map(setting, own[:1] + own[-1:]))
            levels |= dict.fromkeys(own, Level(f"part {part}", " to ".join(ends)))
    return [
        levels[params[axis]] if levels and finite(params.get(axis)) is not None else level_of(params, axis)
        for params in settings
    ]


def _factors(columns: dict[str, list[Level]]) -> dict[tuple[str, ...], list[_Choice]]:
    """The axes that vary. Those that split the settings alike are one."""
    alike: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for axis, column in columns.items():
        numbers: dict[Level, int] = {}
        if any(split := tuple(numbers.setdefault(level, len(numbers)) for level in column)):
            alike[split].append(axis)
    return {tuple(axes): list(zip(*(columns[axis] for axis in axes), strict=True)) for axes in alike.values()}


def _companions(axes: tuple[str, ...], factors: dict[tuple[str, ...], list[_Choice]]) -> list[str]:
    own = factors[axes]
    others = {names: column for names, column in factors.items() if names != axes}
    changes = (
        [axis for names, column in others.items() if column[row] != column[0] for axis in names]
        for row in range(len(own))
        if own[row] != own[0]
    )
    return min(changes, key=len)


def _pooled(groups: list[list[float]]) -> Noise | None:
    # An axis that changes nothing repeats a group, which is no more evidence.
    distinct = [values for values in {tuple(sorted(values)) for values in groups} if values[1:]]
    if not (freedom := sum(len(values) - 1 for values in distinct)):
        return None
    scale = max(abs(value) for values in distinct for value in values) or 1  # Squares must stay finite.
    squares = sum(variance([value / scale for value in values]) * (len(values) - 1) for values in distinct)
    return Noise(scale * math.sqrt(squares / freedom), freedom)


def _effect(axes: tuple[str, ...], blocks: list[_Block], noise: Noise | None) -> Effect:
    means: dict[_Choice, dict[int, float]] = defaultdict(dict)
    for number, block in enumerate(blocks):
        for choice, values in block.items():
            means[choice][number] = fmean(values)

    def differences(pair: tuple[_Choice, _Choice]) -> dict[int, float]:
        ours, theirs = (means[choice] for choice in pair)
        return {number: value - theirs[number] for number, value in ours.items() if number in theirs}

    def size(pair: tuple[_Choice, _Choice]) -> tuple[float, float]:
        own = differences(pair).values()
        return fmean(own), max(own)

    high, low = max(dict.fromkeys(_candidates(blocks)), key=size)
    found, is_beyond_chance, is_reversed = differences((high, low)), None, False
    if noise and noise.deviation:
        # Comparisons share their seeds, so many of them are counted as no surer than one.
        error = noise.deviation * math.sqrt(fmean(1 / len(blocks[n][high]) + 1 / len(blocks[n][low]) for n in found))
        chance = two_sided_tail(fmean(found.values()) / error, noise.freedom)
        is_beyond_chance = chance * math.comb(len(means), 2) < _SIGNIFICANCE  # The widest pair was picked from all.
        ts = [found[n] / noise.deviation / math.sqrt(1 / len(blocks[n][high]) + 1 / len(blocks[n][low])) for n in found]
        weaker, picked_from = min(max(ts), -min(ts)), math.comb(len(means), 2) * len(ts)
        is_reversed = weaker > 0 and two_sided_tail(weaker, noise.freedom) * picked_from < _SIGNIFICANCE
    labels = [tuple(level.label for level in choice) for choice in (high, low)]
    return Effect(axes, labels[0], labels[1], list(found.values()), is_beyond_chance, is_reversed)


def _candidates(blocks: list[_Block]) -> Iterator[tuple[_Choice, _Choice]]:
    """Pairs of values, the higher first. Of a long axis, only those near the ends of a block."""
    for block in blocks:
        ordered = sorted(block, key=lambda choice: -fmean(block[choice]))
        yield from combinations(dict.fromkeys(ordered[:_ENDS] + ordered[-_ENDS:]), 2)


def two_sided_tail(t: float, freedom: int) -> float:
    """Of Student's t, by the finite series of Abramowitz and Stegun, 26.7.3 and 26.7.4."""
    freedom = min(freedom, _MOST_FREEDOM)
    angle, odd = math.atan(abs(t) / math.sqrt(freedom)), freedom % 2
    term, total = math.cos(angle) ** odd, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 1 - (2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total)
