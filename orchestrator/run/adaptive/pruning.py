"""Prunes trials by ASHA: one goes on from a rung only if its curve is among the best to have reached that rung."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from orchestrator.errors import near_match
from orchestrator.plan.settings import PruneSettings
from orchestrator.plan.trials import params_text
from orchestrator.records import Json, PruningVerdict
from orchestrator.run.keys.graph import Graph, Node, RerunScope
from orchestrator.run.keys.growing import Chains
from orchestrator.store.history import metrics_path
from orchestrator.store.metrics import is_number, mean_of, metrics_state, parsed_rows, value_at
from orchestrator.store.trainer_state import TrainerState, missing_figure_hint

_REMEMBERED_BYTES = 256


def rung_reached(step: float, min_step: int, factor: int) -> int | None:
    """The highest of min_step, min_step * factor, ... that is not above `step`."""
    rung = min_step
    while rung * factor <= step:
        rung *= factor
    return rung if rung <= step else None


def is_promoted(score: float, others: Sequence[float], factor: int) -> bool:
    """Higher is better. The first to arrive is promoted, and a tie counts in a trial's favour."""
    return sum(other > score for other in others) < math.ceil((len(others) + 1) / factor)


class Curve:
    """Follows a metrics file as it grows, and keeps one metric's value at each rung."""

    def __init__(self, path: Path, settings: PruneSettings) -> None:
        self.path = path
        self.at_rung: dict[int, float] = {}
        """The first value at or after each rung. One that comes after several rungs counts for the last alone."""
        self.names: set[str] = set()
        self.has_values = False
        self._settings = settings
        self._offset, self._last_bytes = 0, b""
        self._step, self._steps_done, self._total_steps = 0.0, 0.0, math.inf
        self._state_read: tuple[Path, int] | None = None

    @property
    def is_over(self) -> bool:
        """It has reached its `total_steps`, so that stopping it would save nothing."""
        return self._steps_done >= self._total_steps

    def skip_present_rows(self) -> None:
        self.read()
        self.at_rung.clear()
        self.has_values, self._total_steps = False, math.inf

    def read(self) -> list[int]:
        """Read the rows added since the last call. Returns the rungs that have a new value."""
        before = dict(self.at_rung)
        if state := metrics_state(self.path):
            self._read_state(state)
        else:
            self._read_lines()
        return [rung for rung, value in self.at_rung.items() if before.get(rung) != value]

    def _read_state(self, state: TrainerState) -> None:
        """Each of a Trainer's states has all the rows so far."""
        if (state.file, state.changed_at) != self._state_read:
            self._state_read, self._step = (state.file, state.changed_at), 0.0
            self.at_rung.clear()
            for row in state.rows():
                self._take(row)

    def _read_lines(self) -> None:
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            file.seek(self._offset - len(self._last_bytes))
            if file.read(len(self._last_bytes)) != self._last_bytes:
                # Written anew, as after a resume from an earlier checkpoint.
                self._offset, self._last_bytes = file.seek(0), b""
                self.at_rung.clear()
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset, self._last_bytes = self._offset + len(line), line[-_REMEMBERED_BYTES:]
                for row in parsed_rows([line]):
                    self._take(row)

    def _take(self, row: Json) -> None:
        step, value = row["step"], value_at(row, self._settings.metric)
        self._steps_done = step
        if is_number(row.get("total_steps")):
            self._total_steps = row["total_steps"]
        if not is_number(value):
            self.names.update(() if self.has_values else (name for name in row if is_number(row[name])))
            return
        if step < self._step:
            self.at_rung = {rung: kept for rung, kept in self.at_rung.items() if rung < step}
        self._step, self.has_values = step, True
        if rung := rung_reached(step, self._settings.min_step, self._settings.factor):
            self.at_rung.setdefault(rung, value)


class Pruner:
    def __init__(self, graph: Graph, settings: PruneSettings, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._graph = graph
        self._settings = settings
        self._entries = graph.history.segments[-1].stages
        self._curves: dict[Node, Curve] = {}
        self._groups = _SeedGroups(graph)

    def catch_up(self, nodes: Iterable[Node]) -> None:
        """Read the rows that these stages have already. Other trials are compared with them, but they prune nothing."""
        for node in nodes:
            if (curve := self._curve(node)) is None:
                continue
            entry = self._entries[node.id]
            has_run = node.finished or self._graph.is_pruned(node) or (entry.get("attempt") or 0) > 1
            if has_run or (node.binding and curve.path.is_relative_to(node.binding.folder)):
                curve.read()
            elif entry["state"] == "running":
                curve.skip_present_rows()  # A fixed path may hold another run's rows.
            if node.binding and node.binding.receipt and not curve.has_values:
                self._warn_of_missing_metric(curve)

    def verdicts(self, running: Iterable[Node]) -> Iterator[PruningVerdict]:
        """The trials to prune now. Each verdict must be applied to the graph before the next is asked for."""
        for node in list(running):
            curve = self._curve(node)
            rungs = curve.read() if curve else []
            if curve and not curve.is_over and not self._graph.is_pruned(node):
                yield from [verdict for rung in rungs if (verdict := self._judge(node, rung))][:1]

    def _warn_of_missing_metric(self, curve: Curve) -> None:
        stage, name = self._settings.stage, self._settings.metric
        self._notify(
            f"sweep.prune.metric: no row of the metrics of {stage} has a step and a number {name!r}, "
            f"so it cannot be pruned.{near_match(name, sorted(curve.names - {'step'}))}"
            + missing_figure_hint(dict.fromkeys(curve.names), name)
        )

    def _curve(self, node: Node) -> Curve | None:
        path = metrics_path(self._entries[node.id]) if node.spec.name == self._settings.stage else None
        if path is None:
            return None
        if node not in self._curves or self._curves[node].path != self._graph.history.root.folder / path:
            self._curves[node] = Curve(self._graph.history.root.folder / path, self._settings)
        return self._curves[node]

    def _judge(self, node: Node, rung: int) -> PruningVerdict | None:
        ours, sign = self._groups.of(node), 1 if self._settings.goal == "max" else -1
        value = self._mean(ours, rung)
        # The seeds of one setting end alike, or their mean would be that of the lucky ones.
        if value is None or any(member.finished for member in ours):
            return None
        # The stages of a chain have one curve between them.
        groups = dict.fromkeys(self._groups.of(other) for other in self._curves)
        means = {self._groups.chain(group): mean for group in groups if (mean := self._mean(group, rung)) is not None}
        others = [mean for chain, mean in means.items() if chain != self._groups.chain(ours)]
        if is_promoted(sign * value, [sign * other for other in others], self._settings.factor):
            return None
        return {
            "result": str(node.bound.result),
            "trials": self._groups.trials_to_prune(ours),
            "step": rung,
            "value": value,
            "place": 1 + sum(sign * other > sign * value for other in others),
            "of": 1 + len(others),
            "settings": self._settings.model_dump(),
        }

    def _mean(self, group: frozenset[Node], rung: int) -> float | None:
        curves = [self._curves[member] for member in group if member in self._curves]
        values = [curve.at_rung[rung] for curve in curves if rung in curve.at_rung]
        return mean_of(values) if values else None


class _SeedGroups:
    """A stage and its repeats under other seeds, which pruning judges as one."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._by_settings: dict[str, list[str]] = defaultdict(list)
        self._repeats: dict[str, list[str]] = {}
        self._chains = Chains(graph)

    def of(self, node: Node) -> frozenset[Node]:
        plan = self._graph.plan
        is_complete = len(self._repeats) == len(self._graph.by_trial)
        for trial in () if is_complete else [t for t in self._graph.all_trials() if t.id not in self._repeats]:
            settings = params_text({k: v for k, v in trial.params.items() if k not in plan.settings.average_over})
            self._repeats[trial.id] = self._by_settings[settings]
            self._repeats[trial.id].append(trial.id)
        repeats = (self._graph.by_trial[repeat] for trial in node.trials for repeat in self._repeats[trial])
        return frozenset(stages[node.spec.name] for stages in repeats if node.spec.name in stages)

    def chain(self, group: Iterable[Node]) -> frozenset[Node]:
        """The same for groups that grow from one another."""
        return frozenset(map(self._chains.first, group))

    def trials_to_prune(self, group: Collection[Node]) -> list[str]:
        """With those that would grow from it, and so would only train the same steps again."""
        longer = [other for member in group for other in self._chains.after(member) if not other.finished]
        return sorted({trial for member in (*group, *longer) for trial in member.trials})


def recall_verdicts(graph: Graph, rerun: RerunScope | None) -> None:
    """Prunes the trials whose verdicts from earlier launches still hold."""
    for verdict in _standing_in_rerun(graph, rerun) if rerun else _standing_in_launch(graph):
        if not all(node.finished for trial in verdict["trials"] for node in graph.by_trial[trial].values()):
            graph.prune(verdict)


def _standing_in_rerun(graph: Graph, rerun: RerunScope) -> Iterator[PruningVerdict]:
    """In a rerun a verdict holds whatever has changed since, except for the trials that it is asked to revive."""
    selected = set(rerun.trials)

    def is_revived(trial: str, verdict: PruningVerdict) -> bool:
        watched = graph.by_trial[trial].get(verdict["settings"]["stage"])
        is_outdated = rerun.sets_pruning and not _has_present_settings(graph, verdict)
        return trial in selected and (is_outdated or _depends_on(watched, rerun.force))

    for verdict in graph.history.segments[-1].pruned:
        trials = [trial for trial in verdict["trials"] if trial in graph.by_trial and not is_revived(trial, verdict)]
        yield {**verdict, "trials": trials}


def _standing_in_launch(graph: Graph) -> Iterator[PruningVerdict]:
    """In a launch a verdict holds for the result that it judged, unless a later segment let that result finish."""
    if graph.plan.settings.asha is None:
        return
    groups = _SeedGroups(graph)
    by_result = {str(node.binding.result): node for node in graph.nodes.values() if node.binding}
    finished_later: set[Node | None] = set()
    for segment in reversed(graph.history.segments):
        for verdict in segment.pruned:
            node = by_result.get(verdict["result"])
            if node and _has_present_settings(graph, verdict) and finished_later.isdisjoint(group := groups.of(node)):
                yield {**verdict, "trials": groups.trials_to_prune(group)}
        finished_later.update(by_result.get(e["result"]) for e in segment.stages.values() if e["state"] == "ok")


def _has_present_settings(graph: Graph, verdict: PruningVerdict) -> bool:
    prune = graph.plan.settings.asha
    return prune is not None and verdict["settings"] == prune.model_dump()


def _depends_on(node: Node | None, stages: Collection[str]) -> bool:
    """Whether it is one of the stages or needs one, directly or not."""
    return node is not None and (node.spec.name in stages or any(_depends_on(n, stages) for n in node.needs.values()))
