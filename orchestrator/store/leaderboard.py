"""The table that `results` and the report show: the trials of one or several sweeps, ranked together."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Final

from orchestrator.records import (
    Goal,
    Json,
    Manifest,
)
from orchestrator.store.gates import BUILT_IN_GATES, holds, unanimous
from orchestrator.store.metrics import mean_of, spread_of
from orchestrator.store.ranking import Group, as_loss, groups_of, is_dry_run, shared_places, stages_by_trial
from orchestrator.store.spending import Spending, TrialSpending, result_of

_SWEEP_LABELS: Final = ("budget", "training_mode")
_NOT_OF_TRIALS = ("sweep", "cluster", "root", "hydra")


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
        key=lambda row: (is_dry_run(row.values), bool(row.missing), as_loss(row.metric, goal)),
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
