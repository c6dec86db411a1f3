"""What the stages' checks have to say of the work that is left."""

from orchestrator.plan.plan import Finding
from orchestrator.plan.trials import trial_words
from orchestrator.run.graph import Graph, Node

_MOST_SHOWN = 8


def findings_of(graph: Graph, node: Node) -> list[Finding]:
    return graph.plan.findings.get((_first_trial(graph, node), node.spec.name), [])


def to_heed(graph: Graph, kind: str) -> list[str]:
    """Of the stages to run, and those that a search may add. A text is given once, with the first stage it is about."""
    stages = [(_first_trial(graph, node), node.spec.name) for node in graph.to_run()]
    stages += [(trial.id, name) for trial in graph.plan.probes for name in trial.stages]
    places: dict[str, str] = {}
    for trial, name in stages:
        for finding in graph.plan.findings.get((trial, name), ()):
            if finding.kind == kind:
                places.setdefault(finding.text, f"stages.{name}{trial_words(trial)}")
    lines = [f"{place}: {text}" for text, place in places.items()]
    return lines if len(lines) <= _MOST_SHOWN else [*lines[:_MOST_SHOWN], "`plan` shows more, beside their stages."]


def _first_trial(graph: Graph, node: Node) -> str:
    """A shared stage has this trial's settings."""
    return node.trials[0] if node.trials else graph.plan.trials[0].id
