"""The variables that tell a command whose stage it is. They are for labelling runs, and are in no key."""

import json

from orchestrator.formatting import stage_name
from orchestrator.plan.stage import ServiceSpec
from orchestrator.run.keys.graph import Graph, Node

# The system limits the size of a variable.
_MOST_TRIALS = 100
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
    return labels | {
        "ORCHESTRATOR_RUN_NAME": stage_name({"stage": spec.name, "scope": spec.scope, "run_ids": node.trials}),
        "ORCHESTRATOR_TRIALS": json.dumps(node.trials[:_MOST_TRIALS]),
        "ORCHESTRATOR_PARAMS": json.dumps(shared),
    }
