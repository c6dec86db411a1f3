"""Runs a search: the trials that it starts with, and one more whenever the cluster has room."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from orchestrator.errors import UsageError
from orchestrator.plan.plan import Params, Plan, Trial
from orchestrator.plan.planner import Planner
from orchestrator.plan.resources import Resources
from orchestrator.plan.settings import SearchSettings
from orchestrator.plan.trials import params_text
from orchestrator.records import UNSETTLED, Goal, StageEntry
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.keys.graph import Graph
from orchestrator.run.scheduling.placement import Machine, all_fit, size_of
from orchestrator.search.space import Space
from orchestrator.store.ranking import trial_metric, trial_state

if TYPE_CHECKING:
    from orchestrator.search.suggester import Suggester

_MOST_SKIPPED_IN_A_ROW = 1000
_MOST_REFUSED_IN_A_ROW = 50
_MOST_FAILURES_AT_THE_START = 5


class _NeedsPrunedStageError(UsageError):
    pass


class Search:
    def __init__(self, planner: Planner, settings: SearchSettings, earlier_trials: list[Params]) -> None:
        self.failure: str | None = None
        """Why it gave up, if it did."""
        self._planner = planner
        self._settings = settings
        self._space = Space(planner.axes, planner.settings.average_over)
        if not self._space.searched:
            raise UsageError("sweep.search: there is no axis to search. Add one to sweep.params.")
        self._earlier = self._space.suggestions_among(earlier_trials)
        self._suggestions: list[Params] = []
        self._untold_trials: dict[str, list[str]] = {}
        self._live: list[str] = []
        self._scored_or_pruned = self._unscored = self._refused = 0
        self._is_over = False

    @property
    def left(self) -> int:
        return 0 if self._is_over else self._settings.trials - len(self._suggestions)

    def first_plan(self) -> Plan:
        """A random search needs no results, so it is planned, and checked, whole."""
        earlier, budget = [s for s in self._earlier if self._is_wanted(s)], self._settings.trials
        self._suggestions = earlier[:budget]
        notices: list[str] = []
        if len(earlier) > budget:
            notices.append(
                f"Earlier launches have tried {len(earlier)} settings, and the budget holds only the first {budget}. "
                f"To keep them all and search on, set sweep.search.trials above {len(earlier)}."
            )
        if self.left and self._has_tried_everything():
            self._exhaust(notices.append)
        while self.left and (self._settings.method == "random" or not self._suggestions):
            if (suggestion := self._ask(notices.append)) is not None:
                self._suggester.accept()
                self._suggestions.append(suggestion)
        points = [params for suggestion in self._suggestions for params in self._space.trials_of(suggestion)]
        extremes = self._space.extremes(self._suggestions[0]) if self.left and self._suggestions else ()
        probes = [params for s in extremes for params in self._space.trials_of(s)]
        plan, suggested = self._planner.plan([*points, *self._planner.added], probes), set(map(params_text, points))
        self._register([trial for trial in plan.trials if params_text(trial.params) in suggested])
        if self.left:
            notices.append(f"The search suggests up to {budget} settings in all, as slots come free.")
        return replace(plan, notices=[*plan.notices, *notices])

    def stop(self) -> None:
        self._is_over = True

    def may_suggest(self, params: Params) -> bool:
        return bool(self.left and self._space.suggestions_among([params]))

    def outdated_history(self, graph: Graph) -> str | None:
        """A warning if TPE chose the earlier trials by another metric, or by results that no longer hold."""
        if self._settings.method != "tpe" or not graph.history.segments:
            return None
        settings, last = graph.plan.settings, graph.history.segments[-1].header
        if self._earlier and last.get("search") and (last["metric"], last["goal"]) != (settings.metric, settings.goal):
            return (
                f"Earlier trials use up the search's budget, although their settings were chosen for {last['metric']} "
                f"({last['goal']}). To search afresh, give the sweep another sweep.name."
            )
        stage, before = (last["metric"] or "").partition(".")[0], graph.history.results(finished=True)
        scored = (graph.by_trial[trial.id] for trial in graph.plan.trials if (trial.id, stage) in before)
        if not (count := sum(stage in nodes and not nodes[stage].finished for nodes in scored)):
            return None
        return (
            f"Earlier trials run again ({count}) and use up the search's budget, although their settings were chosen "
            "from results that no longer hold. To search afresh, give the sweep another sweep.name."
        )

    def plans_for_free_slots(self, graph: Graph, cluster: Cluster, notify: Callable[[str], None]) -> Iterator[Plan]:
        """Each plan holds one suggestion's trials, and must be added to the graph before the next is asked for."""
        while self.left and self._has_free_slot(graph, cluster.machines):
            self._tell_outcomes(graph)
            if not self._scored_or_pruned and self._unscored >= _MOST_FAILURES_AT_THE_START:
                if self._live:
                    return  # Failures come sooner than successes.
                metric = graph.plan.settings.metric
                self._give_up(f"{self._unscored} settings have failed or given no {metric}, and none has a score.")
            if not self.left or (suggestion := self._ask(notify)) is None:
                return
            try:
                plan = self._planner.plan_more(
                    graph.plan, self._space.trials_of(suggestion), partial(_refuse_doomed, graph, cluster)
                )
            except UsageError as error:
                self._reject(suggestion, error, notify)
                return  # Checks are slow, and the driver has stages to watch and Ctrl-C to answer.
            self._suggester.accept()
            self._suggestions.append(suggestion)
            self._register(plan.trials)
            self._refused = 0
            yield plan

    @cached_property
    def _suggester(self) -> "Suggester":
        # Optuna is slow to import, and a finished search needs none of it.
        from orchestrator.search.suggester import Suggester

        return Suggester(self._space, self._settings, self._suggestions)

    def _ask(self, notify: Callable[[str], None]) -> Params | None:
        for _ in range(_MOST_SKIPPED_IN_A_ROW):
            if (suggestion := self._suggester.ask()) is None:
                break
            if self._is_wanted(suggestion):
                return suggestion
            self._suggester.tell_ignored(suggestion)
        self._exhaust(notify)
        return None

    def _reject(self, suggestion: Params, error: UsageError, notify: Callable[[str], None]) -> None:
        self._suggester.tell_pruned(suggestion)
        self._refused += 1
        if self._refused == 1:
            notify(f"The search passes over some settings: {error}")
        elif self._refused == _MOST_REFUSED_IN_A_ROW and isinstance(error, _NeedsPrunedStageError):
            self._exhaust(notify)
        elif self._refused == _MOST_REFUSED_IN_A_ROW:
            self._give_up(f"{self._refused} suggestions in a row cannot run: {error}")

    def _exhaust(self, notify: Callable[[str], None]) -> None:
        notify(f"The search has no other settings to try after {len(self._suggestions)}.")
        self.stop()

    def _give_up(self, why: str) -> None:
        self.failure = f"The search stops early: {why}"
        self.stop()

    def _has_tried_everything(self) -> bool:
        tried, everything = set(map(params_text, self._suggestions)), self._space.everything()
        return everything is not None and not any(
            params_text(s) not in tried and self._is_wanted(s) for s in everything
        )

    def _is_wanted(self, suggestion: Params) -> bool:
        """What `add` has named is run anyway, and costs no budget."""
        added = self._planner.added
        return not all(params in added or self._planner.skips(params) for params in self._space.trials_of(suggestion))

    def _register(self, trials: list[Trial]) -> None:
        for trial in trials:
            self._untold_trials.setdefault(params_text(self._space.suggestion_of(trial.params)), []).append(trial.id)
            self._live.append(trial.id)

    def _has_free_slot(self, graph: Graph, machines: Sequence[Machine]) -> bool:
        """A trial holds a slot for the largest stage that it has yet to finish, even while it waits for another.

        Otherwise the whole budget would be spent, with no result to go by, while the first shared stage runs.
        """
        slots = {trial: request for trial in self._live if (request := _largest_request(graph, trial))}
        self._live = list(slots)
        if self._settings.parallel:
            return len(slots) < self._settings.parallel
        requests = list(slots.values())
        return not requests or all_fit([*requests, requests[-1]], machines)

    def _tell_outcomes(self, graph: Graph) -> None:
        header = graph.history.segments[-1].header
        for suggestion in self._suggestions:
            if not (trials := self._untold_trials.get(name := params_text(suggestion))):
                continue
            stages = [_entries(graph, trial) for trial in trials]
            states = {trial_state(entries) for entries in stages}
            values = [value for entries in stages if (value := trial_metric(header, entries)) is not None]
            if len(values) == len(trials):
                self._scored_or_pruned += 1
                self._suggester.tell_score(suggestion, _signed(sum(values) / len(values), header["goal"]))
            elif "pruned" in states:
                self._scored_or_pruned += 1
                verdict = next(graph.pruned[trial] for trial in trials if trial in graph.pruned)
                reached = verdict["step"], _signed(verdict["value"], verdict["settings"]["goal"])
                self._suggester.tell_pruned(suggestion, reached)
            elif states & UNSETTLED:
                continue
            elif "cancelled" in states:
                self._suggester.tell_ignored(suggestion)
            else:
                self._unscored += 1
                self._suggester.tell_pruned(suggestion)
            del self._untold_trials[name]


def _refuse_doomed(graph: Graph, cluster: Cluster, trial: Trial) -> None:
    """Refuse a trial that cannot run, or needs a failed or pruned stage, so that it costs none of the budget."""
    if cluster.connected:
        cluster.refuse_impossible(trial.stages.values())
    prune = graph.plan.settings.asha
    for name, node in graph.shared_with(trial).items():
        if graph.history.segments[-1].stages[node.id]["state"] in ("failed", "blocked"):
            raise UsageError(f"they need a stage {name} that has failed.")
        if prune and name == prune.stage and graph.is_pruned(node):
            raise _NeedsPrunedStageError(f"they need a stage {name} that was pruned.")


def _entries(graph: Graph, trial: str) -> dict[str, StageEntry]:
    return {name: graph.history.segments[-1].stages[node.id] for name, node in graph.by_trial[trial].items()}


def _largest_request(graph: Graph, trial: str) -> Resources | None:
    ahead = [name for name, entry in _entries(graph, trial).items() if entry["state"] in UNSETTLED]
    requests = [graph.by_trial[trial][name].spec.resources for name in ahead if trial in graph.selected]
    return max(requests, key=size_of, default=None)


def _signed(value: float, goal: Goal) -> float:
    return value if goal == "max" else -value
