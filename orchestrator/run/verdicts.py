"""Whom a verdict of pruning concerns, and which verdicts of earlier launches still hold."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict

from orchestrator.plan.trials import params_text
from orchestrator.records import Json
from orchestrator.run.graph import Graph, Node, Rerun


class Teams:
    """A stage and its repeats under other seeds, which pruning judges as one."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._by_settings: dict[str, list[str]] = defaultdict(list)
        self._repeats: dict[str, list[str]] = {}

    def of(self, node: Node) -> frozenset[Node]:
        plan = self._graph.plan
        for trial in plan.trials[len(self._repeats) :]:
            settings = params_text({k: v for k, v in trial.params.items() if k not in plan.settings.average_over})
            self._repeats[trial.id] = self._by_settings[settings]
            self._repeats[trial.id].append(trial.id)
        repeats = (self._graph.by_trial[repeat] for trial in node.trials for repeat in self._repeats[trial])
        return frozenset(stages[node.spec.name] for stages in repeats if node.spec.name in stages)


def trials_of(team: Iterable[Node]) -> list[str]:
    return sorted({trial for member in team for trial in member.trials})


def recall_verdicts(graph: Graph, rerun: Rerun | None) -> None:
    for verdict in _left_alone(graph, rerun) if rerun else _on_present_results(graph):
        if not all(node.finished for trial in verdict["trials"] for node in graph.by_trial[trial].values()):
            graph.prune(verdict)


def _left_alone(graph: Graph, rerun: Rerun) -> Iterator[Json]:
    """In a rerun a verdict holds whatever has changed since, except for the trials that it is asked to revive."""
    selected = set(rerun.trials)

    def is_revived(trial: str, verdict: Json) -> bool:
        watched = graph.by_trial[trial].get(verdict["settings"]["stage"])
        is_outdated = rerun.sets_pruning and not _has_present_settings(graph, verdict)
        return trial in selected and (is_outdated or _follows(watched, rerun.force))

    for verdict in graph.history.segments[-1].pruned:
        trials = [trial for trial in verdict["trials"] if trial in graph.by_trial and not is_revived(trial, verdict)]
        yield {**verdict, "trials": trials}


def _on_present_results(graph: Graph) -> Iterator[Json]:
    """In a launch a verdict holds for the result that it was passed on, unless that was let finish afterwards."""
    if graph.plan.settings.prune is None:
        return
    teams = Teams(graph)
    by_result = {str(node.binding.result): node for node in graph.nodes.values() if node.binding}
    finished_later: set[Node | None] = set()
    for segment in reversed(graph.history.segments):
        for verdict in segment.pruned:
            node = by_result.get(verdict["result"])
            if node and _has_present_settings(graph, verdict) and finished_later.isdisjoint(team := teams.of(node)):
                yield {**verdict, "trials": trials_of(team)}
        finished_later.update(by_result.get(e["result"]) for e in segment.stages.values() if e["state"] == "ok")


def _has_present_settings(graph: Graph, verdict: Json) -> bool:
    prune = graph.plan.settings.prune
    return prune is not None and verdict["settings"] == asdict(prune)


def _follows(node: Node | None, stages: Collection[str]) -> bool:
    """It is one of the stages, or is built on one."""
    return node is not None and (node.spec.name in stages or any(_follows(n, stages) for n in node.needs.values()))
