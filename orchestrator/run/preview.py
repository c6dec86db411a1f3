"""What a launch would do, as plain values. Nothing is started or written."""

import shlex
from dataclasses import dataclass
from typing import Literal

from orchestrator.errors import UsageError
from orchestrator.formatting import stage_name
from orchestrator.plan.plan import Finding
from orchestrator.records import Json
from orchestrator.run.explanations import growth_words
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.keys.growing import Chains
from orchestrator.run.launch import Launch, finding_lines, findings_of, notices_of_checks


@dataclass(frozen=True)
class TrialPreview:
    id: str
    params: Json


@dataclass(frozen=True)
class ServicePreview:
    name: str
    resources: str
    command: str


@dataclass(frozen=True)
class StagePreview:
    """A distinct stage, which several trials may share."""

    stage: str
    name: str
    """With its trials, such as `sft [lr-0.1 +2]`."""
    trials: tuple[str, ...]
    action: Literal["run", "reuse", "skip"]
    why: str
    """Why it runs or is skipped, or the result that is reused."""
    resources: str
    command: str = ""
    """This and the rest are only for a stage that runs."""
    growth: str | None = None
    services: tuple[ServicePreview, ...] = ()
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Preview:
    sweep: str
    trials: tuple[TrialPreview, ...]
    stages: tuple[StagePreview, ...]
    notices: tuple[str, ...]
    """Among them, why finished stages run again."""
    check_notices: tuple[str, ...]
    warnings: tuple[str, ...]
    refusals: tuple[str, ...]
    """If there are any, a launch would not start."""


def preview(launch: Launch, graph: Graph) -> Preview:
    refusals = finding_lines(graph, "refusal")
    try:
        launch.cluster.refuse_impossible(node.spec for node in graph.to_run() if node.spec.services)
    except UsageError as error:
        refusals.append(str(error))
    chains = Chains(graph)
    return Preview(
        sweep=graph.plan.settings.name,
        trials=tuple(TrialPreview(trial.id, dict(trial.params)) for trial in graph.plan.trials),
        stages=tuple(_stage(graph, chains, node) for node in graph.own_nodes()),
        notices=tuple(graph.plan.notices),
        check_notices=tuple(notices_of_checks(graph)),
        warnings=tuple(finding_lines(graph, "warning")),
        refusals=tuple(refusals),
    )


def _stage(graph: Graph, chains: Chains, node: Node) -> StagePreview:
    spec = node.spec
    names = spec.name, stage_name(graph.entry(node)), tuple(node.trials)
    if node.finished:
        return StagePreview(*names, "reuse", str(spec.from_folder or node.bound.result), spec.resources.describe())
    if graph.is_pruned(node):
        return StagePreview(*names, "skip", "pruned", spec.resources.describe())
    return StagePreview(
        *names,
        "run",
        _why(node),
        spec.resources.describe(),
        command=shlex.join(spec.argv()),
        growth=growth_words(graph, chains, node),
        services=tuple(ServicePreview(s.name, s.resources.describe(), shlex.join(s.argv())) for s in spec.services),
        findings=tuple(findings_of(graph, node)),
    )


def _why(node: Node) -> str:
    if node.binding:
        return node.binding.why
    return "follows " + (", ".join(name for name, need in node.needs.items() if not need.finished) or "all trials")
