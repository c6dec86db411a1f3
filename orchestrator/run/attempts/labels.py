"""The variables that tell a command whose stage it is. They are for labelling runs, and are in no key."""

import json
import os
import re

from orchestrator.formatting import stage_name
from orchestrator.formatting import text as text_of
from orchestrator.plan.stage import ServiceSpec
from orchestrator.run.keys.graph import Graph, Node

# The system limits the size of a variable.
_LONGEST_VALUE = 1000


def label_variables(graph: Graph, node: Node) -> dict[str, str]:
    spec, ids = node.spec, set(node.trials)
    labels = {"ORCHESTRATOR_SWEEP": graph.history.sweep.name, "ORCHESTRATOR_STAGE": spec.name}
    if isinstance(spec, ServiceSpec):
        return labels
    first, *others = [trial.params for trial in graph.all_trials() if trial.id in ids] or [{}]
    shared = {
        axis: json.loads(text, parse_constant=str)  # An axis may hold inf, which is not JSON.
        for axis, value in first.items()
        if all(axis in other and other[axis] == value for other in others)
        and len(text := json.dumps(value)) <= _LONGEST_VALUE
    }
    name = stage_name({"stage": spec.name, "scope": spec.scope, "run_ids": node.trials or ["default"]})
    tags = {"sweep": graph.history.sweep.name, "stage": spec.name, "run": name}
    defaults = {"WANDB_RUN_GROUP": tags["sweep"], "WANDB_JOB_TYPE": spec.name, "WANDB_NAME": name}
    # Transformers' callback for MLflow reads this one.
    defaults["MLFLOW_TAGS"] = json.dumps(tags | {_tag_name(axis): text_of(value) for axis, value in shared.items()})
    return {
        **labels,
        "ORCHESTRATOR_RUN_NAME": name,
        "ORCHESTRATOR_PARAMS": json.dumps(shared),
        **{variable: value for variable, value in defaults.items() if variable not in os.environ},
    }


def _tag_name(axis: str) -> str:
    """MLflow refuses other characters."""
    return "trial." + re.sub(r"[^\w./-]", "_", axis)
