"""Trials' states, metrics, gates and ranks: within a sweep, and on a leaderboard of several."""

import fnmatch
import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final, TypeVar, cast

from orchestrator.errors import UsageError, near_match
from orchestrator.records import (
    UNSETTLED,
    Goal,
    Json,
    Manifest,
    PlannedTrial,
    StageEntry,
    StageRow,
    SweepHeader,
    TrialRow,
    TrialState,
)
from orchestrator.store.gates import BUILT_IN_GATES, gate, holds, unanimous
from orchestrator.store.metrics import is_number, mean_of, spread_of, value_at
from orchestrator.store.spending import DRY_RUN_BUDGETS, Spending, TrialSpending, result_of

_SWEEP_LABELS: Final = ("budget", "training_mode")
_NOT_OF_TRIALS = ("sweep", "cluster", "root", "hydra")
_ROUNDING = 1e-15
_Stage = TypeVar("_Stage", StageEntry, StageRow)


def stages_by_trial(stages: Iterable[_Stage]) -> dict[str, dict[str, _Stage]]:
    by_trial: dict[str, dict[str, _Stage]] = defaultdict(dict)
    for stage in stages:
        if stage["scope"] == "trial":
            for trial in stage["run_ids"]:
                by_trial[trial][stage["stage"]] = stage
    return by_trial


def as_loss(metric: float | None, goal: Goal) -> float:
    """A key that sorts the best metric first."""
    return -(metric or 0) if goal == "max" else metric or 0


def ranked_trials(header: SweepHeader, entries: Iterable[StageEntry]) -> list[TrialRow]:
    """The trials in their own order. Only completed trials are ranked, and a group that lacks some comes last."""
    by_trial = stages_by_trial(entries)
    trials: list[TrialRow] = []
    for planned in header["trials"]:
        stages = by_trial[planned["id"]]
        row = {**planned, "state": trial_state(stages), "metric": trial_metric(header, stages), "rank": None}
        trials.append(cast(TrialRow, row))
    members = groups_of(header["average_over"], trials)
    whole = min(header.get("group_size", 1), max(map(len, members), default=0))
    for trial, lacking in ((trial, whole - len(own)) for own in members if len(own) < whole for trial in own):
        trial["unlaunched"] = lacking
    groups = [group for group in map(Group, members) if group.scored]
    groups.sort(key=lambda g: (_is_dry_run(g.scored[0]["params"]), bool(g.missing), as_loss(g.mean, header["goal"])))
    for rank, group in enumerate(groups, 1):
        for trial in group.scored:
            trial["rank"] = rank
    return trials


def _is_dry_run(values: Json) -> bool:
    """Its few problems may well give it the best score."""
    return values.get("budget") in DRY_RUN_BUDGETS


class Group:
    """One trial or, under `average_over`, the trials that differ only in those axes."""

    def __init__(self, trials: list[TrialRow]) -> None:
        self.scored = [trial for trial in trials if trial["state"] == "ok" and trial["metric"] is not None]
        self.size = len(trials) + trials[0].get("unlaunched", 0)
        self.missing = self.size - len(self.scored)
        self.mean = mean_of([trial["metric"] or 0 for trial in self.scored]) if self.scored else None


def groups_of(averaged: Sequence[str], trials: Iterable[TrialRow]) -> list[list[TrialRow]]:
    groups: dict[str, list[TrialRow]] = defaultdict(list)
    for trial in trials:
        groups[_settings(averaged, trial) if averaged else trial["id"]].append(trial)
    return list(groups.values())


def ranked_groups(manifest: Manifest) -> list[Group]:
    """In the order of the manifest's ranks, and in each the best trial first."""
    trials = sorted(manifest["trials"], key=lambda trial: as_loss(trial["metric"], manifest["goal"]))
    groups = map(Group, groups_of(manifest.get("average_over", ()), trials))
    return sorted((g for g in groups if g.scored and g.scored[0]["rank"]), key=lambda g: g.scored[0]["rank"] or 0)


def shared_places(best_first: Iterable[tuple[int, float | None]]) -> list[int]:
    """1, 1, 3 for a tie, from each row's missing trials and metric. Means that only rounding sets apart are tied."""
    places: list[int] = []
    leader = (False, math.nan)
    for place, (missing, metric) in enumerate(best_first, 1):
        tied = bool(missing) == leader[0] and math.isclose(metric or 0, leader[1], rel_tol=_ROUNDING)
        places.append(places[-1] if tied else place)
        leader = leader if tied else (bool(missing), metric or 0)
    return places


def _settings(averaged: Sequence[str], trial: PlannedTrial) -> str:
    return _text({name: value for name, value in trial["params"].items() if name not in averaged})


def settings_of(header: SweepHeader, trial: PlannedTrial) -> str:
    """The same for trials that differ only in the axes that are averaged over."""
    return _settings(header["average_over"], trial)


def best_trial(header: SweepHeader, trials: list[TrialRow]) -> TrialRow | None:
    """The best of the first rank. With no metric, or no rival, it is the first trial that completed."""
    completed = [trial for trial in trials if trial["state"] == "ok"]
    if leaders := [trial for trial in completed if trial["rank"] == 1]:
        return min(leaders, key=lambda trial: as_loss(trial["metric"], header["goal"]))
    return completed[0] if len(completed) == 1 or (completed and not header["metric"]) else None


def winners(trials: list[TrialRow], best: str | None) -> list[TrialRow]:
    """The best trial, with those that share its rank."""
    return [trial for trial in trials if trial["rank"] == 1 or trial["id"] == best]


def judged_trials(averaged: Sequence[str], trials: list[TrialRow], launched: Collection[str]) -> list[TrialRow]:
    """Of a whole sweep, those whose gates a narrowed launch answers for: its own, and the winner with its seeds."""
    winning = [t["id"] for own in groups_of(averaged, trials) if any(t["rank"] == 1 for t in own) for t in own]
    return [trial for trial in trials if trial["id"] in launched or trial["id"] in winning]


def deciding_gates(header: SweepHeader, trials: list[TrialRow], entries: list[StageEntry]) -> dict[str, bool | None]:
    """The required gates, in the trials that `require_of` names. One that only some seeds measured does not hold."""
    if not header["require"]:
        return {}
    groups = groups_of(header["average_over"], (trial for trial in trials if trial["state"] in ("ok", "failed")))
    best = best_trial(header, trials)
    if header.get("require_of") == "best":
        groups = [group for group in groups if best in group]
    elif (halving := header.get("halving")) and (rounds := halving["rounds"]):
        # As with pruned trials, those that were cut short answer for no gate, unless one is the winner.
        short = {trial for earlier in rounds[:-1] for trial in earlier["trials"]}.difference(rounds[-1]["trials"])
        groups = [group for group in groups if best in group or group[0]["id"] not in short]
    stages = stages_by_trial(entries)
    completed = {trial["id"] for group in groups for trial in group if trial["state"] == "ok"}

    def verdict(name: str) -> bool | None:
        for group in groups if (held := gate(name, entries, completed)) else ():
            own = {t["id"]: holds(name, (e.get("figures") for e in stages[t["id"]].values())) for t in group}
            if None in own.values() and any(own[trial] for trial in completed.intersection(own)):
                return None
        return held

    return {name: verdict(name) for name in header["require"]}


def deciding_gates_of(manifest: Manifest) -> dict[str, bool | None]:
    return manifest.get("deciding_gates", manifest["required_gates"])


def trial_metric(header: SweepHeader, stages: Mapping[str, StageEntry]) -> float | None:
    stage, _, key = (header["metric"] or "").partition(".")
    value = value_at(stages.get(stage, {}).get("figures"), key)
    return value if is_number(value) else None


def trial_state(stages: Mapping[str, StageEntry]) -> TrialState:
    states = {entry["state"] for entry in stages.values()}
    if "pruned" in states:
        return "pruned"
    if states & UNSETTLED:
        return "pending" if states <= {"pending", "queued"} else "running"
    if states & {"failed", "blocked"}:
        return "failed"
    return "cancelled" if "cancelled" in states else "ok"


def select_trials(trials: Iterable[PlannedTrial], patterns: list[str]) -> list[str]:
    return matching_ids([trial["id"] for trial in trials], patterns)


def matching_ids(ids: list[str], patterns: list[str]) -> list[str]:
    """The trial ids that match any of the globs, or all of them if there is none."""
    for pattern in patterns:
        if not fnmatch.filter(ids, pattern):
            hint = f" Did you mean '*{pattern}*'?" if fnmatch.filter(ids, f"*{pattern}*") else near_match(pattern, ids)
            raise UsageError(f"--trial: no trial matches {pattern!r}.{hint}")
    return [name for name in ids if not patterns or any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


@dataclass(frozen=True)
class Row:
    """One trial or, under `average_over`, the trials of a sweep that differ only in those axes."""

    sweep: str
    trials: list[str]
    state: str
    """Such as `ok`, or `2 ok, 1 failed` if the trials differ."""
    values: Json
    metric: float | None
    """The mean over `n` trials."""
    spread: float | None
    """Their sample standard deviation, which takes two."""
    n: int
    gates: dict[str, bool | None]
    spending: Spending
    can_rank: bool
    """A trial has completed, and has the metric."""
    missing: int
    """How many of its `size` have not."""
    size: int
    """Its trials, and those that no launch has had yet."""
    launch: int | None = None
    """The segment in which its newest result was made, or taken from another sweep."""
    rank: int | None = None
    place: int | None = None
    """The rank that is shown, which ties share."""


@dataclass(frozen=True)
class Leaderboard:
    metric: str | None
    goal: Goal
    sweeps: list[str]
    averaged: list[str]
    """The axes that any of the sweeps averages over."""
    differing: list[str]
    """The names in the rows' `values` that tell them apart."""
    gates: list[str]
    """Those that were measured or are required."""
    rows: list[Row]
    """The best first, and the unranked last."""
    spans_launches: bool = False
    """Some rows' results are not from their sweep's first launch, or some of its trials not in its last."""


def leaderboards(manifests: Iterable[Manifest], overrides: Mapping[str, list[str]] | None = None) -> list[Leaderboard]:
    """One for each metric and goal, because metrics of different kinds cannot be ranked together.

    `overrides` are those of each sweep's launch, which then count among the values.
    """
    by_measure: dict[tuple[str | None, Goal], list[Manifest]] = defaultdict(list)
    for manifest in manifests:
        by_measure[manifest["metric"], manifest["goal"]].append(manifest)
    return [_leaderboard(metric, goal, members, overrides or {}) for (metric, goal), members in by_measure.items()]


def _leaderboard(
    metric: str | None, goal: Goal, manifests: list[Manifest], overrides: Mapping[str, list[str]]
) -> Leaderboard:
    required = [name for manifest in manifests for name in manifest["required_gates"]]
    gates = list(dict.fromkeys([*BUILT_IN_GATES, *required]))
    rows = [row for manifest in manifests for row in _rows(manifest, gates, overrides.get(manifest["sweep"], []))]
    ranked = sorted(
        (row for row in rows if row.can_rank),
        key=lambda row: (_is_dry_run(row.values), bool(row.missing), as_loss(row.metric, goal)),
    )
    places = shared_places((row.missing, row.metric) for row in ranked)
    ranked = [replace(row, rank=n + 1, place=places[n]) for n, row in enumerate(ranked)]
    names = dict.fromkeys(name for row in rows for name in row.values)
    differing = [name for name in names if len({_text(row.values.get(name)) for row in rows}) > 1]
    if all("model" in row.values for row in rows) and "model" in differing and "model.id" in differing:
        differing.remove("model.id")
    return Leaderboard(
        metric=metric,
        goal=goal,
        sweeps=[manifest["sweep"] for manifest in manifests],
        averaged=list(dict.fromkeys(axis for manifest in manifests for axis in manifest.get("average_over", ()))),
        differing=differing,
        gates=[name for name in gates if name in required or any(row.gates[name] is not None for row in rows)],
        rows=[*ranked, *(row for row in rows if not row.can_rank)],
        spans_launches=any((row.launch or 1) > 1 for row in rows) or any("whole_sweep" in m for m in manifests),
    )


def _rows(manifest: Manifest, gates: list[str], overrides: list[str]) -> Iterator[Row]:
    averaged = manifest.get("average_over", ())
    spending = TrialSpending(manifest)
    stages = stages_by_trial(manifest["stages"])
    # A label that is an axis holds all of the axis's values.
    axes = {name for trial in manifest["trials"] for name in trial["params"]}
    labels: Json = {name: manifest[name] for name in _SWEEP_LABELS if name not in axes}
    made_in = {result_of(row): row["segment"] for row in reversed(manifest["commands"]) if row["reason"] is None}
    for trials in groups_of(averaged, manifest["trials"]):
        params = {name: value for name, value in trials[0]["params"].items() if name not in averaged}
        ids = [trial["id"] for trial in trials]
        completed = [trial for trial in trials if trial["state"] == "ok"]
        scores = [trial["metric"] for trial in completed or trials if trial["metric"] is not None]
        results = [[stage["result"] for stage in stages[trial].values()] for trial in ids]
        states = Counter(trial["state"] for trial in trials)
        models = ",".join(dict.fromkeys(trial["model_id"] for trial in trials if trial["model_id"]))
        of_reruns = ([text for stage in stages[name].values() for text in stage["overrides"] or ()] for name in ids)
        overridden = _overridden([[*overrides, *own] for own in of_reruns])
        others = {"model.id": models or None, **labels, **{k: v for k, v in overridden.items() if k not in axes}}
        launches = (made_in.get(result_of(stage)) for trial in ids for stage in stages[trial].values())
        yield Row(
            sweep=manifest["sweep"],
            trials=ids,
            state=", ".join(f"{n} {state}" for state, n in states.items()) if len(states) > 1 else trials[0]["state"],
            values=params | {k: v for k, v in others.items() if k not in params},
            metric=mean_of(scores) if scores else None,
            spread=spread_of(scores),
            n=len(scores),
            gates={name: unanimous(holds(name, own) for own in results) for name in gates},
            spending=spending.of(ids),
            can_rank=bool(completed and scores),
            missing=Group(trials).missing if manifest["metric"] else len(trials) - len(completed),
            size=Group(trials).size,
            launch=max(filter(None, launches), default=None),
        )


def _overridden(overrides_by_trial: list[list[str]]) -> Json:
    """The values that command lines gave. Where the trials differ it is a list, with None for the file's value."""
    given = [dict(map(_assignment, overrides)) for overrides in overrides_by_trial]
    names = (name for values in given for name in values if name.partition(".")[0] not in _NOT_OF_TRIALS)
    columns = {name: [values.get(name) for values in given] for name in names}
    return {name: cells if len(set(map(_text, cells))) > 1 else cells[0] for name, cells in columns.items()}


def _assignment(override: str) -> tuple[str, object]:
    name, _, text = override.lstrip("+").partition("=")
    if name.startswith("~"):
        return name[1:], "(deleted)"
    try:
        return name, json.loads(text, parse_constant=str)
    except ValueError:
        return name, text


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True)
