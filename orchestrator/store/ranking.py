"""Trials' states, metrics and ranks, and the sweep's gates, from the stages' entries."""

import fnmatch
import json
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from orchestrator.errors import UsageError, near_match
from orchestrator.store.documents import Json
from orchestrator.store.figures import figure_at, is_number

UNSETTLED = frozenset({"pending", "queued", "running"})


def stages_by_trial(entries: Iterable[Json]) -> dict[str, dict[str, Json]]:
    by_trial: dict[str, dict[str, Json]] = defaultdict(dict)
    for entry in entries:
        if entry["scope"] == "trial":
            for trial in entry["run_ids"]:
                by_trial[trial][entry["stage"]] = entry
    return by_trial


def ranked_trials(header: Json, entries: Iterable[Json]) -> list[Json]:
    """The trials in their own order, each with `state`, `metric` and `rank`. Only completed trials are ranked."""
    by_trial = stages_by_trial(entries)
    trials = []
    for trial in header["trials"]:
        stages = by_trial[trial["id"]]
        trials.append({**trial, "state": trial_state(stages), "metric": trial_metric(header, stages), "rank": None})

    groups: dict[str, list[Json]] = defaultdict(list)
    for trial in trials:
        if trial["state"] == "ok" and trial["metric"] is not None:
            groups[settings_of(header, trial)].append(trial)
    sign = -1 if header["goal"] == "max" else 1
    by_mean = sorted(groups.values(), key=lambda group: sign * fmean(trial["metric"] for trial in group))
    for rank, group in enumerate(by_mean, 1):
        for trial in group:
            trial["rank"] = rank
    return trials


def settings_of(header: Json, trial: Json) -> str:
    """The same for trials that differ only in the axes that are averaged over."""
    params = {name: value for name, value in trial["params"].items() if name not in header["average_over"]}
    return json.dumps(params, sort_keys=True)


def best_trial(header: Json, trials: list[Json]) -> Json | None:
    """The best of the first rank. With no metric, or no rival, it is the first trial that completed."""
    completed = [trial for trial in trials if trial["state"] == "ok"]
    if leaders := [trial for trial in completed if trial["rank"] == 1]:
        return (max if header["goal"] == "max" else min)(leaders, key=lambda trial: trial["metric"])
    return completed[0] if len(completed) == 1 or (completed and not header["metric"]) else None


def gate(name: str, entries: Iterable[Json], completed: set[str]) -> bool | None:
    """True only if true wherever a completed trial or a sweep stage measured it."""
    counted = (e for e in entries if e["scope"] == "sweep" or not completed.isdisjoint(e["run_ids"]))
    measured = [value for entry in counted if (value := figure_at(entry.get("figures"), name)) is not None]
    return all(value is True for value in measured) if measured else None


def trial_metric(header: Json, stages: dict[str, Json]) -> float | None:
    stage, _, figure = (header["metric"] or "").partition(".")
    value = figure_at(stages.get(stage, {}).get("figures"), figure)
    return value if is_number(value) else None


def trial_state(stages: dict[str, Json]) -> str:
    states = {entry["state"] for entry in stages.values()}
    if "pruned" in states:
        return "pruned"
    if states & UNSETTLED:
        return "pending" if states <= {"pending", "queued"} else "running"
    if states & {"failed", "blocked"}:
        return "failed"
    return "cancelled" if "cancelled" in states else "ok"


def select_trials(trials: list[Json], patterns: list[str]) -> list[str]:
    """The ids that match any of the globs, or all of them if there is none."""
    ids = [trial["id"] for trial in trials]
    for pattern in patterns:
        if not fnmatch.filter(ids, pattern):
            hint = f" Did you mean '*{pattern}*'?" if fnmatch.filter(ids, f"*{pattern}*") else near_match(pattern, ids)
            raise UsageError(f"--trial: no trial matches {pattern!r}.{hint}")
    return [name for name in ids if not patterns or any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
