"""What a launch would do. Nothing is started or written."""

import shlex

from orchestrator.errors import UsageError
from orchestrator.formatting import stage_name
from orchestrator.run.explanations import growth_words, knock_on_notices
from orchestrator.run.forecast.sweep import Forecast
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.keys.growing import Chains
from orchestrator.run.launch import Launch, finding_lines, findings_of, foreseen, notices_of_checks
from orchestrator.run.preview_records import Preview, ServicePreview, Span, StagePreview, TrialPreview


def preview(launch: Launch, graph: Graph) -> Preview:
    refusals = finding_lines(graph, "refusal")
    request = launch.job_request(graph) if launch.submits(graph) else None
    notices = request.notices() if request else launch.tenancy.notices() if launch.tenancy else ()
    try:
        if request:
            request.refuse_impossible()
        launch.cluster.refuse_impossible(foreseen(graph) if launch.has_work(graph) else ())
    except UsageError as error:
        refusals.append(str(error))
    chains = Chains(graph)
    forecast = Forecast(launch, graph, chains)
    return Preview(
        sweep=graph.plan.settings.name,
        trials=tuple(TrialPreview(trial.id, dict(trial.params)) for trial in graph.plan.trials),
        stages=tuple(_stage(graph, chains, node, forecast.seconds.get(node)) for node in graph.own_nodes()),
        notices=(*graph.plan.notices, *notices),
        knock_on_notices=tuple(knock_on_notices(graph)),
        check_notices=tuple(notices_of_checks(graph)),
        warnings=tuple(finding_lines(graph, "warning")),
        refusals=tuple(refusals),
        estimate=forecast.estimate(),
        batch_script=request.script.text if request else None,
    )


def _stage(graph: Graph, chains: Chains, node: Node, seconds: Span | None) -> StagePreview:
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
        findings=tuple((finding.kind, finding.text) for finding in findings_of(graph, node)),
        seconds=seconds,
    )


def _why(node: Node) -> str:
    if node.binding:
        return node.binding.why
    return "follows " + (", ".join(name for name, need in node.needs.items() if not need.finished) or "all trials")
