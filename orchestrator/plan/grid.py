"""Which combinations of the axes' values are trials: all, those of zipped axes, or hand-picked ones."""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.config_files import Config
from orchestrator.plan.overrides import MOST_TRIALS, Override, dotted, is_sweep_wide, parse_override
from orchestrator.plan.plan import Params
from orchestrator.plan.resolution import Resolved
from orchestrator.plan.schema import entries, read_mapping, unexpected
from orchestrator.plan.trials import combinations, params_text, read_assignments

Options = Callable[[str], list[str]]
_SETTING = re.compile(r"\$\{\s*([\w.-]+)\s*\}")


@dataclass(frozen=True)
class Grid:
    axes: list[Override]
    """Each with its distinct values."""
    zipped: list[list[str]] = field(default_factory=list)
    tables: list[list[Params]] = field(default_factory=list)
    """The rows of each group of zipped axes, or the hand-picked trials. All other axes are crossed with them."""
    is_picked: bool = False
    notices: list[str] = field(default_factory=list)

    def points(self) -> Iterator[Params]:
        factors = self._factors(lambda axis: list(combinations([axis])))
        if math.prod(map(len, factors)) > MOST_TRIALS:
            raise UsageError(f"sweep.params: these axes make more than {MOST_TRIALS:,} trials, which is the limit.")
        return self._crossed(factors)

    def first_points(self) -> Iterator[Params]:
        """Of any grid, however large. An interval stands for its two ends."""
        return itertools.islice(self._crossed(self._factors(_rows_of)), MOST_TRIALS)

    def _crossed(self, factors: list[list[Params]]) -> Iterator[Params]:
        for rows in itertools.product(*factors):
            point = {key: value for row in rows for key, value in row.items()}
            # The order is that of the trial's id, which must not depend on other hand-picked trials.
            yield point if self.is_picked else {axis.key: point[axis.key] for axis in self.axes}

    def columns(self) -> dict[str, list[Any]]:
        """The axes' values, from which a rerun makes the same grid. A zipped one keeps its repeats."""
        columns = {axis.key: list(axis.values) for axis in self.axes}
        for keys, rows in zip(self.zipped, self.tables, strict=False):
            columns |= {key: [row[key] for row in rows] for key in keys}
        return columns

    def group_size(self, average_over: Collection[str]) -> int:
        """How many trials each setting has at least."""
        factors = self._factors(_rows_of)
        settings = ([{k: v for k, v in row.items() if k not in average_over} for row in rows] for rows in factors)
        return math.prod(min(Counter(map(params_text, rows)).values()) for rows in settings)

    def refuse_search(self) -> None:
        if self.tables:
            what = "sweep.params lists whole trials" if self.is_picked else "sweep.zip ties axes together"
            raise UsageError(
                f"sweep.search: a search chooses each axis's value itself, but {what}. Set sweep.search.method=grid "
                "and sweep.search.trials=null, or search plain axes and give the dependent settings in sweep.cases."
            )

    def _factors(self, rows_of: Callable[[Override], list[Params]]) -> list[list[Params]]:
        owners = {key: number for number, rows in enumerate(self.tables) for row in rows for key in row}
        factors: dict[int | str, list[Params]] = {0: self.tables[0]} if self.is_picked else {}
        for axis in self.axes:
            number = owners.get(axis.key)
            factors[axis.key if number is None else number] = rows_of(axis) if number is None else self.tables[number]
        return list(factors.values())


def read_grid(
    params: Any, zipped: Any, command_line: list[Override], options: Options, saved: Mapping[str, list[Any]]
) -> Grid:
    """The file's axes, replaced, narrowed or joined by those of the command line. A rerun has `saved` columns."""
    picked = _picked_trials(params) if isinstance(params, list) else None
    declared = _axes_of(picked) if picked else _file_axes(params, options)
    axes, given = dict(declared), set[str]()
    for override in command_line:
        if override.deletes:
            axes.pop(override.key, None)
        elif override.is_axis or override.key in axes:
            axes[override.key] = replace(override, adds=override.adds or axes.get(override.key, override).adds)
            given.add(override.key)
    for key, axis in axes.items():
        axes[key] = axis = replace(axis, values=tuple(saved.get(key, axis.values)))
        if not axis.values:
            raise UsageError(f"{axis.source}: this axis has no values.")
        if is_sweep_wide(axis.key):
            raise UsageError(f"{axis.source}: {axis.key} is one for the whole sweep. For a list, write [a,b].")
    groups = [kept for keys in _groups(zipped, [*declared, *axes]) if (kept := [key for key in keys if key in axes])]
    notices: list[str] = []
    if picked and groups:
        raise UsageError("sweep.zip: sweep.params lists whole trials, so it has no axes to zip. Take one of them out.")
    if picked:
        rows = [{setting.key: setting.value for setting in row if setting.key in axes} for row in picked]
        tables = [_steered(rows, [axes[key] for key in axes if key in given and key in declared], notices)]
    else:
        tables = [zipped_rows([axes[key] for key in keys], declared, notices) for keys in groups]
    tables = [list({params_text(row): row for row in rows}.values()) for rows in tables]
    for key in declared if picked else itertools.chain(*groups):
        if values := tuple(row[key] for rows in tables for row in rows if key in row):
            axes[key] = replace(axes[key], values=values)
        else:
            axes.pop(key, None)
    distinct = [replace(a, values=tuple({json.dumps(v): v for v in a.values}.values())) for a in axes.values()]
    return Grid(distinct, groups, tables, bool(picked), notices)


def listed_settings(params: Any) -> dict[str, str]:
    """For each axis that is an interpolation, such as `${models}`, the setting that lists its values."""
    axes = dotted(params) if isinstance(params, dict) else ()
    return {key: found[1] for key, value in axes if isinstance(value, str) and (found := _SETTING.fullmatch(value))}


def with_listed_values(params: Any, resolved: Resolved, command_line: list[Override]) -> Any:
    if not (settings := listed_settings(params)):
        return params
    axes = {key: value for key, value in dotted(params) if value is not None}
    for key in settings:
        replaced = [list(override.values) for override in command_line if override.key == key.lstrip("+")]
        value = replaced[-1] if replaced else resolved.text(f"sweep.params.{key}", axes[key])
        axes[key] = value if isinstance(value, list) else [value]
    return axes


def zipped_rows(axes: Sequence[Override], declared: Mapping[str, Override], notices: list[str]) -> list[Params]:
    """Axes of equal length pair up. Otherwise some of an axis's `declared` values choose among the declared rows."""
    for axis in axes:
        if axis.is_interval:
            raise UsageError(f"{axis.source}: an interval cannot be zipped. List the values.")
    if len({len(axis.values) for axis in axes}) == 1:
        return _side_by_side(axes)
    own = [declared[axis.key] for axis in axes if axis.key in declared]
    if len({len(axis.values) for axis in own}) != 1:
        raise _unequal(axes)
    rows = _side_by_side(own)
    changed = [axis for axis in axes if axis.key not in declared or axis.values != declared[axis.key].values]
    replacing = [axis for axis in changed if not _is_among(axis, rows)]
    rows = _narrowed(rows, [axis for axis in changed if axis not in replacing], "zipped rows", notices)
    for axis in replacing:
        values = axis.values * len(rows) if len(axis.values) == 1 else axis.values
        if len(values) != len(rows):
            raise _unequal(axes)
        rows = [row | {axis.key: value} for row, value in zip(rows, values, strict=True)]
    return rows


def _file_axes(params: Any, options: Options) -> dict[str, Override]:
    axes: dict[str, Override] = {}
    for key, value in dotted(entries(read_mapping("sweep.params", params))):
        source = f"sweep.params.{key}"
        if isinstance(value, str) and value.startswith("${"):
            raise UsageError(f"{source}: an axis cannot be an interpolation, but of one setting. List its values here.")
        if isinstance(value, str):
            axis = parse_override(f"{key}={value}", options, source)
        else:
            values = tuple(value) if isinstance(value, list) else (value,)
            axis = Override(key.lstrip("+"), values, source, adds=key.count("+"))
        axes[axis.key] = axis
    return axes


def _picked_trials(params: list[Any]) -> list[list[Override]]:
    if not params:
        raise UsageError("sweep.params: this list has no trials. Add one, such as `- {lr: 0.1}`.")
    for number, row in enumerate(params):
        if not isinstance(row, dict):
            raise unexpected(f"sweep.params[{number}]", row, "a trial's settings, such as {lr: 0.1, seed: 1}")
    return [read_assignments(f"sweep.params[{number}]", row) for number, row in enumerate(params)]


def _axes_of(picked: list[list[Override]]) -> dict[str, Override]:
    axes: dict[str, Override] = {}
    for setting in itertools.chain(*picked):
        known = axes.get(setting.key, replace(setting, values=()))
        axes[setting.key] = replace(known, values=(*known.values, setting.value), adds=known.adds or setting.adds)
    return axes


def _groups(zipped: Any, axes: Collection[str]) -> list[list[str]]:
    if not zipped:
        return []
    groups = [zipped] if isinstance(zipped, list) and all(isinstance(key, str) for key in zipped) else zipped
    if not isinstance(groups, list) or not all(isinstance(keys, list) and len(keys) > 1 for keys in groups):
        raise unexpected("sweep.zip", zipped, "lists of two or more axes, such as [[model, learning_rate]]")
    groups = [[str(key).lstrip("+") for key in keys] for keys in groups]
    for key, count in Counter(itertools.chain(*groups)).items():
        if key not in axes:
            raise UsageError(f"sweep.zip: {key!r} is not an axis.{near_match(key, dict.fromkeys(axes))}")
        if count > 1:
            raise UsageError(f"sweep.zip: {key} is named twice. Put all that advance with it in one list.")
    return groups


def _steered(rows: list[Params], axes: list[Override], notices: list[str]) -> list[Params]:
    """Values that hand-picked trials have choose among them. Others are tried in every one."""
    replacing = [axis for axis in axes if axis.is_interval or not _is_among(axis, rows)]
    rows = _narrowed(rows, [axis for axis in axes if axis not in replacing], "hand-picked trials", notices)
    notices += [f"{axis.source} replaces {axis.key} in every hand-picked trial." for axis in replacing]
    return [row | point for row in rows for point in combinations(replacing)]


def _narrowed(rows: list[Params], axes: list[Override], what: str, notices: list[str]) -> list[Params]:
    kept = [row for row in rows if all(axis.key in row and row[axis.key] in axis.values for axis in axes)]
    typed = " ".join(axis.source for axis in axes)
    if not kept:
        raise UsageError(f"{typed}: none of the {what} has all of these. To run it too, use `add`.")
    if len(kept) < len(rows):
        notices.append(f"{typed} keeps {len(kept)} of the {len(rows)} {what}.")
    return kept


def _is_among(axis: Override, rows: list[Params]) -> bool:
    present = [row[axis.key] for row in rows if axis.key in row]
    return all(value in present for value in axis.values)


def _rows_of(axis: Override) -> list[Params]:
    return [{axis.key: value} for value in axis.values]


def _side_by_side(axes: Sequence[Override]) -> list[Config]:
    keys = [axis.key for axis in axes]
    return [dict(zip(keys, values, strict=True)) for values in zip(*(axis.values for axis in axes), strict=True)]


def _unequal(axes: Iterable[Override]) -> UsageError:
    lengths = ", ".join(f"{axis.key} has {len(axis.values)}" for axis in axes)
    return UsageError(f"sweep.zip: axes that advance together need equally many values, but {lengths}.")
