"""The settings that belong to the whole sweep: `root`, and the sections `sweep` and `cluster`."""

import os
import re
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, StrictInt

from orchestrator.errors import UsageError
from orchestrator.plan.overrides import MOST_TRIALS
from orchestrator.plan.resolution import Resolved
from orchestrator.plan.resources import ClusterSettings
from orchestrator.plan.schema import (
    Flag,
    Section,
    Size,
    Text,
    Texts,
    at_least,
    expecting,
    read,
    read_mapping,
    unexpected,
)
from orchestrator.records import Goal

_Count = Annotated[StrictInt, at_least(0)]
_Positive = Annotated[StrictInt, at_least(1)]
_Metric = Annotated[Text, expecting("STAGE.KEY, a key of that stage's result.json", lambda key: "." in key or not key)]


@dataclass(frozen=True)
class SearchSettings:
    method: Literal["random", "tpe"]
    trials: int
    seed: int
    startup: int
    parallel: int | None


@dataclass(frozen=True)
class PruneSettings:
    stage: str
    metric: str
    goal: Goal
    min_step: int
    factor: int


@dataclass(frozen=True)
class SweepSettings:
    name: str
    root: str
    metric: str | None
    goal: Goal
    average_over: tuple[str, ...]
    require: tuple[str, ...]
    search: SearchSettings | None
    prune: PruneSettings | None
    cluster: ClusterSettings


class _Search(Section):
    method: Literal["grid", "random", "tpe"] = "grid"
    trials: _Positive | None = None
    seed: _Count = 0
    startup: _Positive | None = None
    parallel: _Positive | None = None

    def settings(self, metric: str | None) -> SearchSettings | None:
        """None for a grid."""
        if self.method == "grid":
            if self.trials is not None:
                raise UsageError(
                    "sweep.search.trials: a grid runs every combination. "
                    "Set it to null, or the method to random or tpe."
                )
            return None
        if self.trials is None or self.trials > MOST_TRIALS:
            raise unexpected("sweep.search.trials", self.trials, f"how many trials to run, from 1 to {MOST_TRIALS:,}")
        if self.method == "tpe" and not metric:
            raise UsageError("sweep.search.method: tpe learns from the trials' results, so it needs sweep.metric.")
        startup = self.startup or min(max(self.trials // 3, 2), 10)
        return SearchSettings(self.method, self.trials, self.seed, startup, self.parallel)


class _Prune(Section):
    method: Literal["asha", "none"] = "asha"
    stage: Text | None = None
    metric: Text | None = None
    goal: Goal | None = None
    min_step: _Positive = 1
    factor: Annotated[StrictInt, at_least(2)] = 3

    def settings(self, metric: str | None, goal: Goal) -> PruneSettings | None:
        if not self.model_fields_set or self.method == "none":
            return None
        if not (stage := self.stage or (metric or "").partition(".")[0]):
            raise unexpected("sweep.prune.stage", self.stage, "the stage whose metrics are watched")
        if not (name := self.metric):
            raise unexpected("sweep.prune.metric", name, f"a key of the rows in the metrics file of {stage}")
        # Pruning in the wrong direction would quietly keep the worst trials.
        if not self.goal and re.search("loss|error|perplexity" if goal == "max" else "reward|accuracy", name, re.I):
            raise UsageError(
                f"sweep.prune.goal: sweep.goal is {goal}, which may not suit {name}. Set it to max or min."
            )
        return PruneSettings(stage, name, self.goal or goal, self.min_step, self.factor)


class _Sweep(Section):
    name: Text | None = None
    metric: _Metric | None = None
    goal: Goal = "max"
    average_over: Texts = ()
    require: Texts = ()
    search: _Search = _Search()
    prune: _Prune = _Prune()


class _Cluster(Section):
    address: Text | None = None
    cpus: _Positive | None = None
    gpus: _Count | None = None
    memory: Size | None = None
    dashboard: Flag = True
    autoscale: Annotated[Flag | None, BeforeValidator(lambda value: None if value == "auto" else value)] = None

    def settings(self) -> ClusterSettings:
        address = self.address or os.environ.get("RAY_ADDRESS") or "local"
        if "://" in address:
            raise UsageError(
                f"cluster.address: {address} is not a head node's HOST:PORT (6379 by default). The driver must see the "
                "cluster's files, so run it on a node, or through `ray job submit`."
            )
        return replace(ClusterSettings(**dict(self)), address=None if address == "local" else address)


# The planner reads the further keys, some of them anew for each trial.
SWEEP_FIELDS = (*_Sweep.model_fields, "params", "cases", "choices", "without_gpus", "caveat")
SEARCH_FIELDS, PRUNE_FIELDS, CLUSTER_FIELDS = (tuple(section.model_fields) for section in (_Search, _Prune, _Cluster))


def read_settings(resolved: Resolved, file_name: str) -> SweepSettings:
    read_mapping("sweep", resolved.raw.get("sweep"), SWEEP_FIELDS)
    sweep = _Sweep.read("sweep", {name: resolved.value(f"sweep.{name}") for name in _Sweep.model_fields})
    name = sweep.name or file_name.rpartition("/")[2]
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise UsageError(f"sweep.name: {name!r} names a folder, so it may have only letters, digits, _ . + and -.")
    return SweepSettings(
        name=name,
        root=read(Annotated[Text, expecting("a folder", bool)], "root", resolved.value("root")),
        metric=sweep.metric,
        goal=sweep.goal,
        average_over=sweep.average_over,
        require=sweep.require,
        search=sweep.search.settings(sweep.metric),
        prune=sweep.prune.settings(sweep.metric, sweep.goal),
        cluster=_Cluster.read("cluster", resolved.value("cluster")).settings(),
    )
