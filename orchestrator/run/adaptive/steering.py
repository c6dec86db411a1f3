"""Where a launch's trials come from: its config, `add`, a search, and the rounds of halving."""

from dataclasses import replace

from orchestrator.errors import UsageError
from orchestrator.plan.config_files import ConfigFiles
from orchestrator.plan.overrides import parse_override
from orchestrator.plan.plan import Invocation, Plan
from orchestrator.plan.planner import Planner
from orchestrator.plan.resolution import refuse_own_results
from orchestrator.plan.trials import params_text, trial_words
from orchestrator.run.adaptive.halving import Halving
from orchestrator.run.adaptive.search import Search
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.keys.graph import Graph
from orchestrator.store.history import launch_headers
from orchestrator.store.layout import Root, SweepPaths


class Steering:
    def __init__(self, planner: Planner, root: Root, sweep: SweepPaths, cluster: Cluster) -> None:
        self.planner = planner
        self.search: Search | None = None
        self.halving: Halving | None = None
        self._root, self._sweep, self._cluster = root, sweep, cluster
        self._suggests = True

    @property
    def is_searching(self) -> bool:
        return self.search is not None and self.search.left > 0

    def plan(self, *, suggest: bool = True) -> Plan:
        """The trials to start with. Without `suggest`, a search keeps to those that it has."""
        planner, self._suggests = self.planner, suggest
        headers = launch_headers(self._root, self._sweep)
        earlier = [trial for header in headers for trial in header["trials"]]
        ids = {params_text(trial["params"]): trial["id"] for trial in earlier}
        planner.locate(self._cluster.has_gpus, self._cluster.hardware, ids)
        if headers:
            planner.keep_additions(Invocation(**headers[-1]["recipe"]))
        points = [trial["params"] for trial in earlier]
        if planner.settings.search is None:
            plan = planner.plan()
        else:
            self.search = search = Search(planner, planner.settings.search, points)
            if not suggest and not planner.settings.halving:
                search.stop()
            plan = search.first_plan()
            points = [params for params in points if not search.may_suggest(params)]
        for trial in plan.trials:
            refuse_own_results(trial.config, trial.stages.values(), self._sweep.folder)
        if prune := planner.settings.halving:
            self.halving = Halving(planner, prune, plan)
            plan = self.halving.first_plan()
        return planner.plan_earlier(plan, points)

    def replay_rounds(self, graph: Graph) -> None:
        """Adds the rounds of halving that follow from the results which are there already."""
        while self.halving and (more := self.halving.next_plan(graph, graph.entry)):
            graph.add_trials(more)

    def review_addition(self, plan: Plan) -> list[str]:
        """Raises if a launch would refuse the values that were added last. Returns notices."""
        addition = plan.invocation.added[-1]
        if addition["points"] and all(map(self.planner.skips, addition["points"])):
            raise UsageError("sweep.cases skips every one of these trials.")
        ours = [t for t in plan.trials if any(point.items() <= t.params.items() for point in addition["points"])]
        overrides = [parse_override(text, ConfigFiles({}).options) for text in addition["overrides"]]
        return self.planner.review.of_rerun(ours, overrides) if ours else []

    def extend(self, graph: Graph, invocation: Invocation) -> Plan:
        """While the sweep runs: the trials that an invocation with one more addition has beyond the graph's.

        All is planned anew, as a rerun will plan it. Nothing changes if that raises.
        """
        steering = Steering(Planner(invocation), self._root, self._sweep, self._cluster)
        plan = steering.plan(suggest=self._suggests or bool(invocation.added[-1]["search_trials"]))
        notices, known = steering.review_addition(plan), {trial.id for trial in graph.plan.trials}
        trials = [trial for trial in plan.trials if trial.id not in known]
        for trial in trials:
            for name in trial.stages:
                if refusals := [f.text for f in plan.findings.get((trial.id, name), ()) if f.kind == "refusal"]:
                    raise UsageError(f"stages.{name}{trial_words(trial.id)}: {refusals[0]}")
            if self._cluster.connected:
                self._cluster.refuse_impossible(trial.stages.values())
        self.planner, self.search, self.halving = steering.planner, steering.search, steering.halving
        self._suggests = steering._suggests
        return replace(plan, trials=trials, notices=notices)
