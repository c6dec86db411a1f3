"""Trials' states, metrics, gates and ranks within a sweep."""

import fnmatch
import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar, cast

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
from orchestrator.store.gates import gate, holds
from orchestrator.store.metrics import is_number, mean_of, value_at
from orchestrator.store.spending import DRY_RUN_BUDGETS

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
    groups.sort(key=lambda g: (is_dry_run(g.scored[0]["params"]), bool(g.missing), as_loss(g.mean, header["goal"])))
    for rank, group in enumerate(groups, 1):
        for trial in group.scored:
            trial["rank"] = rank
    return trials


def is_dry_run(values: Json) -> bool:
    """Such a trial is ranked last, since its few problems may well give it the best score."""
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
    return json.dumps({name: value for name, value in trial["params"].items() if name not in averaged}, sort_keys=True)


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
