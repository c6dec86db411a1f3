"""What `add` makes of its arguments: further trials, and a larger budget for a search."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.errors import UsageError
from orchestrator.plan.composer import Composer
from orchestrator.plan.grid import Grid, zipped_rows
from orchestrator.plan.overrides import MOST_TRIALS, Override, is_sweep_wide, parse_override
from orchestrator.plan.plan import Addition, Invocation, Params
from orchestrator.plan.trials import params_text
from orchestrator.records import PlannedTrial, SegmentHeader

SEARCH_BUDGET = "sweep.search.trials"


def with_addition(header: SegmentHeader, texts: list[str]) -> Invocation | None:
    """The launch's invocation with what the overrides add. None if it has all that already."""
    invocation = Invocation(**header["recipe"])

    def options(group: str) -> list[str]:
        return Composer(invocation.sweep, invocation.files).options(group)

    overrides = {text: parse_override(text, options) for text in texts}
    for override in overrides.values():
        if override.deletes or (is_sweep_wide(override.key) and override.key != SEARCH_BUDGET):
            raise UsageError(f"{override.source}: `add` takes values for axes, or {SEARCH_BUDGET}. Launch it instead.")
        if sum(other.key == override.key for other in overrides.values()) > 1:
            raise UsageError(f"{override.key} is given twice. For several values, write {override.key}=A,B.")
    axes = {text: override for text, override in overrides.items() if override.key != SEARCH_BUDGET}
    budgets = [_raised_budget(header, override) for override in overrides.values() if override.key == SEARCH_BUDGET]
    points = _new_points(header, invocation, list(axes.values())) if axes else []
    if not points and not any(budgets):
        return None
    addition: Addition = {
        "overrides": list(axes),
        "points": points,
        "amendments": [_inherited(point, header["trials"], invocation) for point in points],
        "search_trials": budgets[0] if budgets else None,
    }
    return replace(invocation, added=[*invocation.added, addition])


def _raised_budget(header: SegmentHeader, override: Override) -> int | None:
    if not (search := header.get("search")):
        raise UsageError(f"{override.source}: the sweep is a grid. Name the values to add, as in lr=0.1,0.3.")
    if override.is_axis or type(override.value) is not int or not search["trials"] <= override.value <= MOST_TRIALS:
        raise UsageError(f"{override.source}: expected the new total, from {search['trials']} to {MOST_TRIALS:,}.")
    return override.value if override.value > search["trials"] else None


def _new_points(header: SegmentHeader, invocation: Invocation, named: list[Override]) -> list[Params]:
    """The named values, with each combination that the trials have of the sweep's other axes."""
    halved = halving["axis"] if (halving := header.get("halving")) else None
    given, others = _named_points(named, invocation.zipped), {}
    added = [key for addition in invocation.added for point in addition["points"] for key in point if key != halved]
    axes = dict.fromkeys([*invocation.axes, *added])
    for trial in header["trials"]:
        params = {key: trial["params"][key] for key in axes if key in trial["params"]}
        params |= {key: values[0] for key, values in invocation.axes.items() if key == halved}
        others[params_text({**params, **dict.fromkeys(given[0])})] = params
    if len(header["trials"]) + len(given) * len(others) > MOST_TRIALS:
        raise UsageError(f"These values make more than {MOST_TRIALS:,} trials, which is the limit.")
    present = [trial["params"] for trial in header["trials"]]
    present += [{key: value for key, value in params.items() if key != halved} for params in present if halved]
    known = set(map(params_text, present))
    points = ({**params, **own} for params, own in itertools.product(others.values(), given))
    return [point for text, point in {params_text(point): point for point in points}.items() if text not in known]


def _named_points(named: list[Override], zipped: list[list[str]]) -> list[Params]:
    axes = {axis.key: axis for axis in named}
    groups = [keys for keys in zipped if not axes.keys().isdisjoint(keys)]
    for keys in groups:
        if not axes.keys() >= set(keys):
            raise UsageError(f"sweep.zip: {' and '.join(keys)} advance together, so give `add` values for each.")
    return list(Grid(named, groups, [zipped_rows([axes[key] for key in keys], {}, []) for keys in groups]).points())


def _inherited(point: Params, trials: Sequence[PlannedTrial], invocation: Invocation) -> list[str]:
    """The reruns' overrides that all of its nearest trials have, such as a smaller batch for one model."""
    if not invocation.amendments:
        return []
    alike = {t["id"]: sum(t["params"].get(key) == value for key, value in point.items()) for t in trials}
    most = max(alike.values())
    nearest = [invocation.amendments.get(trial, []) for trial, count in alike.items() if count == most]
    keys = {text: text.lstrip("+~").partition("=")[0] for text in nearest[0]}
    return [text for text, key in keys.items() if key not in point and all(text in own for own in nearest)]
