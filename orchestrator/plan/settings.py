"""The settings that belong to the whole sweep."""

import re
from dataclasses import dataclass

from orchestrator.errors import UsageError
from orchestrator.plan.cluster_settings import ClusterSettings, read_cluster
from orchestrator.plan.fields import Fields
from orchestrator.plan.resolution import Resolved
from orchestrator.plan.search_settings import PruneSettings, SearchSettings, read_prune, read_search

SWEEP_FIELDS = (
    *("name", "params", "cases", "choices", "without_gpus"),
    *("metric", "goal", "average_over", "require", "search", "prune", "caveat"),
)


@dataclass(frozen=True)
class SweepSettings:
    name: str
    root: str
    metric: str | None
    goal: str
    average_over: tuple[str, ...]
    require: tuple[str, ...]
    search: SearchSettings | None
    prune: PruneSettings | None
    cluster: ClusterSettings


def is_sweep_wide(key: str) -> bool:
    return key.partition(".")[0] in ("sweep", "cluster", "root")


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
    metric, goal = sweep.text("metric"), sweep.choice("goal", ("max", "min"))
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
