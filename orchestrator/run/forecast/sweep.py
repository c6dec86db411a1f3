"""The time and GPU hours of all that a launch would run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from orchestrator.formatting import counted, names_in_short
from orchestrator.plan.plan import Trial
from orchestrator.plan.stage import StageSpec
from orchestrator.run.forecast.durations import Durations
from orchestrator.run.forecast.simulation import longest_path, simulate
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.keys.growing import Chains, Length, has_begun, length_of, result_to_grow, split_length
from orchestrator.run.launch import Launch
from orchestrator.run.preview_records import UNKNOWN, Estimate, Span, covering
from orchestrator.run.scheduling.jobs import Job
from orchestrator.run.scheduling.placement import Demand, Service
from orchestrator.store.digests import digest_of
from orchestrator.store.metrics import is_number, latest_metrics


@dataclass(frozen=True)
class _Item:
    job: Job
    spec: StageSpec
    seconds: Span


@dataclass(frozen=True)
class _Totals:
    seconds: Span
    gpu_seconds: Span
    path: list[str]
    path_seconds: Span


class Forecast:
    def __init__(self, launch: Launch, graph: Graph, chains: Chains) -> None:
        self._launch, self._graph, self._chains = launch, graph, chains
        self._durations = Durations(graph, is_local=launch.cluster.embedded)
        self._trials = {trial.id: trial for trial in graph.all_trials()}
        self.seconds = {node: self._seconds_of(node) for node in graph.to_run()}
        """Of each stage to run. None with nothing to go by."""
        self._is_placed = True

    def estimate(self) -> Estimate | None:
        """None if nothing would run."""
        items = [*map(self._item, self.seconds), *self._suggested()]
        if not items:
            return None
        phases = [self._totals([item for item in items if item.spec.scope == scope]) for scope in ("trial", "sweep")]
        seconds = sum((phase.seconds for phase in phases), Span())
        gpu_seconds = sum((phase.gpu_seconds for phase in phases), Span())
        return Estimate(
            seconds=self._bounded(seconds),
            gpu_hours=self._bounded(gpu_seconds * (1 / 3600)),
            longest_path=tuple(name for phase in phases for name in phase.path),
            longest_path_seconds=sum((phase.path_seconds for phase in phases), Span()),
            unknown=(unknown := tuple({item.spec.name: None for item in items if item.seconds == UNKNOWN})),
            caveats=tuple(self._caveats(items, unknown)),
        )

    def _seconds_of(self, node: Node) -> Span | None:
        if node.spec.scope == "sweep":  # Any trial may turn out the best.
            trials = [trial for trial in self._graph.plan.trials if node.spec.name in trial.stages]
            spans = [self._durations.seconds(trial, node.spec.name) for trial in trials]
            return covering(list(filter(None, spans))) if all(spans) else None
        span = self._durations.seconds(self._trials[node.trials[0]], node.spec.name, self._grown_from(node))
        if span and has_begun(node):  # It may go on from where it was, or start over.
            path = self._graph.entry(node).get("metrics")
            row = latest_metrics(self._graph.history.root.folder / (path or node.bound.folder / "metrics.jsonl")) or {}
            if is_number(total := row.get("total_steps")) and is_number(step := row.get("step")) and 0 < step <= total:
                return replace(span * (1 - step / total), most=span.most)
        return span

    def _grown_from(self, node: Node) -> Length | None:
        if not node.spec.grows or has_begun(node):
            return None
        nearest = next((n for n in self._chains.before(node) if n.finished or self._graph.is_selected(n)), None)
        if nearest and not nearest.finished:
            return length_of(nearest.spec)
        shorter = result_to_grow(self._graph, node)
        return split_length(node.spec, shorter.identity, node.spec.grows)[0] if shorter else None

    def _item(self, node: Node) -> _Item:
        needs = {name: need.id for name, need in node.needs.items()}
        if node.spec.scope == "sweep":
            needs = {name: need.id for name, need in self._graph.sweep_nodes.items() if name in node.spec.needs}
        after = tuple(other.id for other in self._chains.before(node) if not has_begun(node))
        job = replace(self._job(node.id, node.spec, needs), after=after, trials=tuple(node.trials))
        return _Item(job, node.spec, self.seconds[node] or UNKNOWN)

    def _job(self, name: str, spec: StageSpec, needs: dict[str, str]) -> Job:
        services = []
        for service in spec.services:
            own = [service.identity(), service.read_paths(), [needs.get(need) for need in service.needs]]
            services.append(Service(digest_of(own), service.resources, service.local))
        if services and not self._launch.cluster.could_ever_run(Demand(spec.resources, tuple(services))):
            services = [each for each, service in zip(services, spec.services, strict=True) if not service.optional]
        return Job(name, tuple(dict.fromkeys(needs.values())), spec.resources, services=tuple(services))

    def _suggested(self) -> Iterator[_Item]:
        """The stages of the settings that a search has yet to suggest, each as long as at any end of its axes."""
        graph, search = self._graph, self._launch.steering.search
        if not (search and search.left and graph.plan.probes and graph.plan.settings.search):
            return
        spans: dict[str, list[Span]] = {}
        own: dict[str, Trial] = {}
        for probe in graph.plan.probes:
            shared = graph.shared_with(probe)
            for name, spec in probe.stages.items():
                if spec.scope == "trial" and name not in shared and not spec.from_folder:
                    spans.setdefault(name, []).append(self._durations.seconds(probe, name) or UNKNOWN)
                    own[name] = probe
        first, repeats = graph.by_trial[graph.plan.trials[0].id], graph.plan.group_size
        at_once = (graph.plan.settings.search.parallel or search.left) * repeats
        for number in range(search.left * repeats):
            ids = {name: node.id for name, node in first.items()} | {name: f"{name} {number}" for name in own}
            after = tuple(f"{name} {number - at_once}" for name in own)
            for name, probe in own.items():
                spec = probe.stages[name]
                job = self._job(ids[name], spec, {need: ids[need] for need in spec.needs if need in ids})
                yield _Item(replace(job, after=after, trials=(f" {number}",)), spec, covering(spans[name]))

    def _totals(self, items: Sequence[_Item]) -> _Totals:
        by_id = {item.job.id: item for item in items}
        cases = [_jobs(by_id, case) for case in range(3)]
        paths = [longest_path(jobs) for jobs in cases]
        path_seconds = Span(*(sum(job.expected_seconds for job in path) for path in paths))
        seconds, gpu_seconds = self._on_the_cluster(cases, path_seconds)
        unbounded = [item.job for item in items if item.seconds.most == math.inf]
        if unbounded:
            seconds, path_seconds = replace(seconds, most=math.inf), replace(path_seconds, most=math.inf)
        if any(job.demand.wants_gpus for job in unbounded):
            gpu_seconds = replace(gpu_seconds, most=math.inf)
        return _Totals(seconds, gpu_seconds, [by_id[job.id].spec.name for job in paths[1]], path_seconds)

    def _on_the_cluster(self, cases: list[list[Job]], path_seconds: Span) -> tuple[Span, Span]:
        """The seconds and the GPU seconds, from the jobs at their least, likely and most."""
        least, likely, most = cases
        if not any(job.expected_seconds for job in most):
            return Span(), Span()
        if (machines := self._launch.cluster.known_machines()) and (usual := simulate(likely, machines)):
            runs = [usual if jobs == likely else simulate(jobs, machines) or usual for jobs in cases]
            return _around([run.seconds for run in runs]), _around([run.gpu_seconds for run in runs])
        self._is_placed = False
        cards = [sum(j.expected_seconds * each.gpus for j in jobs for each in j.demand.requests()) for jobs in cases]
        unshared = (job for job in least if not job.resources.gpu_memory)
        whole_cards = sum(job.expected_seconds * job.resources.gpus * job.resources.nodes for job in unshared)
        in_turn = sum(job.expected_seconds for job in most)
        return replace(path_seconds, most=in_turn), Span(whole_cards, *cards[1:])

    def _rounds_left(self) -> int:
        halving = self._launch.steering.halving
        return len(halving.progress()["budgets"]) - len(halving.rounds) if halving and not halving.failure else 0

    def _bounded(self, span: Span) -> Span:
        if self._rounds_left() and span.most:
            return replace(span, most=math.inf)
        return replace(span, least=0) if self._graph.plan.settings.asha and span.most < math.inf else span

    def _caveats(self, items: Sequence[_Item], unknown: Sequence[str]) -> Iterator[str]:
        durations, search = self._durations, self._launch.steering.search
        if unlike := [f"{name} ({names_in_short(why)})" for name in unknown if (why := durations.unlike.get(name))]:
            yield f"Earlier runs differ too much: {names_in_short(unlike)}."
        yield from durations.timings.complaints.values()
        if all(item.seconds == UNKNOWN for item in items):
            if any(trial.labels.get("budget") == "full" for trial in self._graph.plan.trials):
                yield "A run with budget=smoke will do."
            return
        if durations.from_capped_runs:
            yield "Times are scaled up from a short run."
        if short := list(durations.given_too_little):
            yield f"That gave {names_in_short(short)} fewer rows, so it may take far longer."
        if durations.assumed:
            yield f"Taken not to change a time: {names_in_short(list(durations.assumed))}."
        if search and search.left:
            yield f"It counts {counted(search.left, 'setting')} that the search has yet to suggest."
        if self._graph.plan.settings.asha:
            yield "It counts every trial to its end, although pruning may stop some."
        if rounds := self._rounds_left():
            yield f"It leaves out {counted(rounds, 'later round')} of halving."
        if any(item.job.services for item in items):
            yield "It leaves out the time that services take to start."
        if not self._is_placed:
            yield "The machines are not known, so no stage is taken to wait. The upper end runs one at a time."


def _around(values: list[float]) -> Span:
    """A schedule may end sooner although its jobs take longer."""
    return Span(min(values), values[1], max(values))


def _jobs(items: dict[str, _Item], case: int) -> list[Job]:
    """At their least (0), likely (1) or most (2), and without the needs that have finished."""
    jobs = []
    for item in items.values():
        span, needs = item.seconds, tuple(need for need in item.job.needs if need in items)
        seconds = (span.least, span.likely, span.most if span.most < math.inf else span.likely)[case]
        jobs.append(replace(item.job, needs=needs, expected_seconds=seconds))
    return jobs
