"""The settings that belong to the whole sweep."""

import os
import re
from dataclasses import dataclass
from typing import Any, get_args

from orchestrator.errors import UsageError
from orchestrator.plan.fields import Fields
from orchestrator.plan.overrides import MOST_TRIALS
from orchestrator.plan.resolution import Resolved
from orchestrator.plan.resources import ClusterSettings
from orchestrator.records import Goal

SWEEP_FIELDS = (
    *("name", "params", "cases", "choices", "without_gpus"),
    *("metric", "goal", "average_over", "require", "search", "prune", "caveat"),
)


@dataclass(frozen=True)
class SweepSettings:
    name: str
    root: str
    metric: str | None
    goal: Goal
    average_over: tuple[str, ...]
    require: tuple[str, ...]
    search: "SearchSettings | None"
    prune: "PruneSettings | None"
    cluster: ClusterSettings


def read_settings(resolved: Resolved, file_name: str) -> SweepSettings:
    Fields("sweep", resolved.raw.get("sweep"), SWEEP_FIELDS)
    names = ("name", "metric", "goal", "average_over", "require")
    sweep = Fields("sweep", {name: resolved.value(f"sweep.{name}") for name in names})
    name = sweep.text("name") or file_name.rpartition("/")[2]
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise UsageError(f"sweep.name: {name!r} names a folder, so it may have only letters, digits, _ . + and -.")
    if "." not in (sweep.text("metric") or "."):
        raise sweep.error("metric", "STAGE.KEY, a key of that stage's result.json")
    root = resolved.value("root")
    if root is None or root == "" or isinstance(root, list | dict | bool):
        raise UsageError(f"root: expected a folder, not {root!r}.")
    metric, goal = sweep.text("metric"), sweep.choice("goal", get_args(Goal))
    return SweepSettings(
        name=name,
        root=str(root),
        metric=metric,
        goal=goal,
        average_over=sweep.texts("average_over"),
        require=sweep.texts("require"),
        search=read_search(resolved.value("sweep.search"), metric),
        prune=read_prune(resolved.value("sweep.prune"), metric, goal),
        cluster=read_cluster(resolved.value("cluster")),
    )


SEARCH_FIELDS = ("method", "trials", "seed", "startup", "parallel")
PRUNE_FIELDS = ("method", "stage", "metric", "goal", "min_step", "factor")


@dataclass(frozen=True)
class SearchSettings:
    method: str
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


def read_search(mapping: Any, metric: str | None) -> SearchSettings | None:
    """None for a grid."""
    fields = Fields("sweep.search", mapping, SEARCH_FIELDS)
    method, trials = fields.choice("method", ("grid", "random", "tpe")), fields.count("trials", least=1)
    if method == "grid":
        if trials is not None:
            raise UsageError(
                "sweep.search.trials: a grid runs every combination. Set it to null, or the method to random or tpe."
            )
        return None
    if trials is None or trials > MOST_TRIALS:
        raise fields.error("trials", f"how many trials to run, from 1 to {MOST_TRIALS:,}")
    if method == "tpe" and not metric:
        raise UsageError("sweep.search.method: tpe learns from the trials' results, so it needs sweep.metric.")
    startup = fields.count("startup", least=1) or min(max(trials // 3, 2), 10)
    return SearchSettings(method, trials, fields.count("seed") or 0, startup, fields.count("parallel", least=1))


def read_prune(mapping: Any, metric: str | None, goal: Goal) -> PruneSettings | None:
    fields = Fields("sweep.prune", mapping, PRUNE_FIELDS)
    if not fields.values or fields.choice("method", ("asha", "none")) == "none":
        return None
    stage, name = fields.text("stage") or (metric or "").partition(".")[0], fields.text("metric")
    if not stage:
        raise fields.error("stage", "the stage whose metrics are watched")
    if not name:
        raise fields.error("metric", f"a key of the rows in the metrics file of {stage}")
    if "goal" in fields.values:
        goal = fields.choice("goal", get_args(Goal))
    elif re.search("loss|error|perplexity" if goal == "max" else "reward|accuracy", name, re.IGNORECASE):
        # Pruning in the wrong direction would quietly keep the worst trials.
        raise UsageError(f"sweep.prune.goal: sweep.goal is {goal}, which may not suit {name}. Set it to max or min.")
    return PruneSettings(
        stage, name, goal, fields.count("min_step", least=1) or 1, fields.count("factor", least=2) or 3
    )


CLUSTER_FIELDS = ("address", "cpus", "gpus", "memory", "dashboard", "autoscale")


def read_cluster(section: object) -> ClusterSettings:
    fields = Fields("cluster", section, CLUSTER_FIELDS)
    address = fields.text("address") or os.environ.get("RAY_ADDRESS") or "local"
    if "://" in address:
        raise UsageError(
            f"cluster.address: {address} is not a head node's HOST:PORT (6379 by default). The driver must see the "
            "cluster's files, so run it on a node, or through `ray job submit`."
        )
    return ClusterSettings(
        address=None if address == "local" else address,
        cpus=fields.count("cpus", least=1),
        gpus=fields.count("gpus"),
        memory=fields.size("memory"),
        dashboard=fields.flag("dashboard", True),
        autoscale=None if fields.values.get("autoscale", "auto") == "auto" else fields.flag("autoscale", False),
    )
