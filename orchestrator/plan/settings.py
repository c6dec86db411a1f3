"""The settings that belong to the whole sweep: the sections `sweep` and `cluster`."""

import os
import re
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt

from orchestrator.errors import UsageError
from orchestrator.plan.allocation import within_grant
from orchestrator.plan.notify import Recipient, read_recipients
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
from orchestrator.plan.slurm import SlurmSettings
from orchestrator.records import Goal, RequireOf

_Count = Annotated[StrictInt, at_least(0)]
_Positive = Annotated[StrictInt, at_least(1)]
_Metric = Annotated[Text, expecting("STAGE.KEY, a key of that stage's result.json", lambda key: "." in key or not key)]
_SUGGESTS_OTHER_GOAL = {"max": "loss|error|perplexity", "min": "reward|accuracy"}


class SearchSettings(Section):
    method: Literal["grid", "random", "tpe"] = "grid"
    trials: _Positive = 0
    seed: _Count = 0
    startup: _Positive = 0
    parallel: _Positive | None = None

    def completed(self, metric: str | None) -> Self | None:
        """With `trials` required and `startup` filled in. None for a grid."""
        if self.method == "grid":
            if self.trials:
                raise UsageError(
                    "sweep.search.trials: a grid runs every combination. "
                    "Set it to null, or the method to random or tpe."
                )
            return None
        if not 0 < self.trials <= MOST_TRIALS:
            expected = f"how many trials to run, from 1 to {MOST_TRIALS:,}"
            raise unexpected("sweep.search.trials", self.trials or None, expected)
        if self.method == "tpe" and not metric:
            raise UsageError("sweep.search.method: tpe learns from the trials' results, so it needs sweep.metric.")
        return self.model_copy(update={"startup": self.startup or min(max(self.trials // 3, 2), 10)})


class PruneSettings(Section):
    method: Literal["asha", "halving", "none"] = Field(
        "asha", exclude=True
    )  # The settings stored with a verdict lack it.
    stage: Text = ""
    metric: Text = ""
    goal: Goal = "max"
    min_step: _Positive = 1
    factor: Annotated[StrictInt, at_least(2)] = 3

    def completed(self, metric: str | None, goal: Goal) -> Self | None:
        """`stage` and `goal` default to those of the sweep's metric. None if nothing is to be pruned."""
        if not self.model_fields_set or self.method == "none":
            return None
        given = self.model_dump(exclude_unset=True)
        if self.method == "halving":
            if not metric:
                raise UsageError("sweep.prune.method: halving compares the trials' results, so it needs sweep.metric.")
            for key, value in (("metric", metric), ("goal", goal)):
                if given.get(key, value) != value:
                    raise UsageError(f"sweep.prune.{key}: halving goes by sweep.{key}, {value}. Set this one to null.")
            return self
        if not (stage := self.stage or (metric or "").partition(".")[0]):
            raise unexpected("sweep.prune.stage", given.get("stage"), "the stage whose metrics are watched")
        if not (name := given.get("metric")):
            raise unexpected("sweep.prune.metric", name, f"a key of the rows in the metrics file of {stage}")
        # Pruning in the wrong direction would quietly keep the worst trials.
        if "goal" not in given and re.search(_SUGGESTS_OTHER_GOAL[goal], name, re.IGNORECASE):
            raise UsageError(
                f"sweep.prune.goal: sweep.goal is {goal}, which may not suit {name}. Set it to max or min."
            )
        return self.model_copy(update={"stage": stage, "goal": given.get("goal", goal)})


class SweepSettings(Section):
    name: Text = ""
    metric: _Metric | None = None
    goal: Goal = "max"
    average_over: Texts = ()
    require: Texts = ()
    require_of: RequireOf = "all"
    search: SearchSettings | None = None
    prune: PruneSettings | None = None
    notify: tuple[Recipient, ...] = Field((), exclude=True)

    @property
    def asha(self) -> PruneSettings | None:
        return self.prune if self.prune and self.prune.method == "asha" else None

    @property
    def halving(self) -> PruneSettings | None:
        return self.prune if self.prune and self.prune.method == "halving" else None


class ClusterSection(Section):
    address: Text | None = None
    cpus: _Positive | None = None
    gpus: _Count | None = None
    gpu_memory: Size | None = None
    memory: Size | None = None
    dashboard: Flag = True
    autoscale: Annotated[Flag | None, BeforeValidator(lambda value: None if value == "auto" else value)] = None
    slurm: SlurmSettings = SlurmSettings()


# The planner reads the further keys, some of them anew for each trial.
SWEEP_FIELDS = (*SweepSettings.model_fields, "params", "zip", "cases", "choices", "without_gpus", "caveat")


def read_settings(resolved: Resolved, file_name: str) -> SweepSettings:
    section = read_mapping("sweep", resolved.raw.get("sweep"), SWEEP_FIELDS)
    given = {name: resolved.value(f"sweep.{name}") for name in SweepSettings.model_fields if name != "notify"}
    sweep: SweepSettings = read(SweepSettings, "sweep", given)
    name = sweep.name or file_name.rpartition("/")[2]
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise UsageError(f"sweep.name: {name!r} names a folder, so it may have only letters, digits, _ . + and -.")
    if sweep.require_of == "best" and sweep.require and not sweep.metric:
        raise UsageError("sweep.require_of: best needs sweep.metric, which says what the best trial is.")
    search = sweep.search and sweep.search.completed(sweep.metric)
    prune = sweep.prune and sweep.prune.completed(sweep.metric, sweep.goal)
    if search and search.method == "tpe" and prune and prune.method == "halving":
        raise UsageError(
            "sweep.prune.method: halving starts with all its trials, so tpe would have nothing to learn from. "
            "Set sweep.search.method=random, or prune with asha."
        )
    notify = read_recipients(section.get("notify"))
    return sweep.model_copy(update={"name": name, "search": search, "prune": prune, "notify": notify})


def read_cluster(resolved: Resolved) -> tuple[ClusterSettings, SlurmSettings | None]:
    """The second is None without `cluster=slurm`."""
    cluster: ClusterSection = read(ClusterSection, "cluster", resolved.value("cluster"))
    address = cluster.address or os.environ.get("RAY_ADDRESS") or "local"
    if "://" in address:
        raise UsageError(
            f"cluster.address: {address} is not a head node's HOST:PORT (6379 by default). The driver must see the "
            "cluster's files, so run it on a node, or through `ray job submit`."
        )
    shared = {name: value for name, value in cluster if name != "slurm"}
    settings = replace(ClusterSettings(**shared), address=None if address in ("local", "slurm") else address)
    if address == "slurm":
        return settings, cluster.slurm
    return settings if settings.address else within_grant(settings), None
