"""`sweep.search` and `sweep.prune`."""

import re
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.plan.fields import Fields
from orchestrator.plan.overrides import MOST_TRIALS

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
    goal: str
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


def read_prune(mapping: Any, metric: str | None, goal: str) -> PruneSettings | None:
    fields = Fields("sweep.prune", mapping, PRUNE_FIELDS)
    if not fields.values or fields.choice("method", ("asha", "none")) == "none":
        return None
    stage, name = fields.text("stage") or (metric or "").partition(".")[0], fields.text("metric")
    if not stage:
        raise fields.error("stage", "the stage whose metrics are watched")
    if not name:
        raise fields.error("metric", f"a key of the rows in the metrics file of {stage}")
    if "goal" in fields.values:
        goal = fields.choice("goal", ("max", "min"))
    elif re.search("loss|error|perplexity" if goal == "max" else "reward|accuracy", name, re.IGNORECASE):
        # Pruning in the wrong direction would quietly keep the worst trials.
        raise UsageError(f"sweep.prune.goal: sweep.goal is {goal}, which may not suit {name}. Set it to max or min.")
    return PruneSettings(
        stage, name, goal, fields.count("min_step", least=1) or 1, fields.count("factor", least=2) or 3
    )
