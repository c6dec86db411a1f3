"""Successive halving: all trials run to a small budget, and the best share grows, round after round.

Each round's run is a trial of its own, with the budget among its settings. Who goes on follows from results alone, so
nothing depends on the order in which stages end, and any launch works the rounds out again.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.checks import place_of
from orchestrator.plan.plan import Params, Plan, Trial
from orchestrator.plan.planner import Planner
from orchestrator.plan.settings import PruneSettings
from orchestrator.plan.stage import StageSpec
from orchestrator.plan.trials import params_text, trial_words
from orchestrator.records import UNSETTLED, HalvingProgress, HalvingRound, StageEntry
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.keys.growing import length_of, split_length
from orchestrator.store.metrics import is_number, mean_of, value_at
from orchestrator.store.ranking import as_loss

_MOST_NAMED = 5
EntryOf = Callable[[Node], StageEntry]


@dataclass(frozen=True)
class _Entrant:
    """A trial as the config has it, at its whole budget."""

    trial: Trial
    budget: float


class Halving:
    def __init__(self, planner: Planner, settings: PruneSettings, whole: Plan) -> None:
        """`whole` has the trials at their whole budgets."""
        self._planner, self._settings, self._sweep = planner, settings, whole.settings
        self._metric_stage, _, self._metric_key = (whole.settings.metric or "").partition(".")
        first = whole.trials[0]
        self._stage = settings.stage or self._last_growing_stage(first)
        self._name = self._budget_name(first)
        self.axis = place_of(first.config, first.stages[self._stage], self._name)
        """The setting that says how far to go."""
        swept = whole.invocation.axes.get(self.axis, [])
        if any(value != swept[0] for value in swept):
            raise UsageError(f"sweep.prune: halving chooses {self.axis} itself. Give it one value, the whole budget.")
        # A trial that `add` gave a budget of its own just runs.
        entered = [t for t in whole.trials if self.axis not in t.params or t.params[self.axis] in swept]
        self._others = [t.params for t in whole.trials if self.axis in t.params and t.params[self.axis] not in swept]
        self._groups: dict[str, list[_Entrant]] = defaultdict(list)
        for trial in entered:
            setting = {key: value for key, value in trial.params.items() if key not in self._sweep.average_over}
            self._groups[params_text(setting)].append(_Entrant(trial, self._whole_budget(trial)))
        most = max(entrant.budget for group in self._groups.values() for entrant in group)
        if settings.min_step >= most:
            raise UsageError(f"sweep.prune.min_step: {settings.min_step} is not below {self.axis}, which is {most:g}.")
        self._budgets: list[float] = [settings.min_step]
        while self._budgets[-1] < most:
            self._budgets.append(min(self._budgets[-1] * settings.factor, most))
        self.rounds: list[HalvingRound] = []
        """Those that have begun."""
        self.failure: str | None = None

    def first_plan(self) -> Plan:
        entrants = [entrant for group in self._groups.values() for entrant in group]
        points = [self._params(entrant, self._budgets[0]) for entrant in entrants]
        plan = self._planner.plan([*points, *self._others])
        planned = {params_text(trial.params): trial for trial in plan.trials}
        for entrant, params in zip(entrants, points, strict=True):
            self._refuse_other_changes(entrant.trial, planned.get(params_text(params)), params[self.axis])
        counts = [len(self._groups)]
        for _ in self._budgets[1:]:
            counts.append(self._share(counts[-1]))
        steps = ", ".join(f"{count} to {budget:g}" for count, budget in zip(counts, self._budgets, strict=True))
        return replace(plan, notices=[*plan.notices, f"Halving over {self.axis}, by {self._sweep.metric}: {steps}."])

    def progress(self) -> HalvingProgress:
        return {"axis": self.axis, "budgets": self._budgets, "rounds": self.rounds}

    def next_plan(self, graph: Graph, entry_of: EntryOf, cancelled: Collection[str] = ()) -> Plan | None:
        """The trials that the next round lacks, if the one before has been judged. They must be added to the graph."""
        trials = {params_text(trial.params): trial.id for trial in graph.plan.trials}
        groups, before = list(self._groups.values()), dict[str, str]()
        self.rounds = []
        for budget in self._budgets:
            points = {entrant.trial.id: self._params(entrant, budget) for group in groups for entrant in group}
            if missing := {name: params for name, params in points.items() if params_text(params) not in trials}:
                return self._planner.plan_more(graph.plan, missing.values(), like=[before[name] for name in missing])
            before = {name: trials[params_text(params)] for name, params in points.items()}
            self.rounds.append({"budget": budget, "trials": list(before.values()), "promoted": None})
            if budget == self._budgets[-1]:
                break
            scores: dict[str, float] = {}
            for name, trial in before.items():
                entry = entry_of(graph.by_trial[trial][self._metric_stage])
                if entry["state"] in UNSETTLED or (entry["state"] == "cancelled" and trial not in cancelled):
                    return None
                if entry["state"] == "ok" and is_number(score := value_at(entry.get("figures"), self._metric_key)):
                    scores[name] = score
            if not (groups := self._best(groups, scores)):
                self.failure = f"Halving stops at {self.axis}={budget:g}: no trial has a {self._sweep.metric}."
                break
            self.rounds[-1]["promoted"] = [before[entrant.trial.id] for group in groups for entrant in group]
        return None

    def verdicts(self) -> list[str]:
        """A sentence on each round that has been judged."""
        sentences = []
        for ours in self.rounds:
            if promoted := ours["promoted"]:
                names = ", ".join(promoted[:_MOST_NAMED]) + ", ..." * (len(promoted) > _MOST_NAMED)
                share = f"{len(promoted)} of {len(ours['trials'])}"
                sentences.append(f"Halving grows {share} beyond {self.axis}={ours['budget']:g}: {names}.")
        return sentences

    def _best(self, groups: list[list[_Entrant]], scores: dict[str, float]) -> list[list[_Entrant]]:
        """As in the ranking: seeds count by their mean, a group that lacks some comes last, and ties go by order."""
        standings = []
        for number, group in enumerate(groups):
            if own := [scores[entrant.trial.id] for entrant in group if entrant.trial.id in scores]:
                standings.append((len(own) < len(group), as_loss(mean_of(own), self._sweep.goal), number))
        chosen = sorted(standings)[: self._share(len(groups))]
        return [groups[number] for number in sorted(number for _, _, number in chosen)]

    def _share(self, count: int) -> int:
        return math.ceil(count / self._settings.factor)

    def _params(self, entrant: _Entrant, budget: float) -> Params:
        return {**entrant.trial.params, self.axis: min(entrant.budget, budget)}

    def _last_growing_stage(self, trial: Trial) -> str:
        growing = [name for name in _leading_to(trial, self._metric_stage) if trial.stages[name].grows]
        if not growing:
            raise UsageError(f"sweep.prune: halving needs a stage with `grows` on the way to {self._sweep.metric}.")
        return growing[-1]

    def _budget_name(self, trial: Trial) -> str:
        """The first name in `grows` that has a value."""
        where, stage = trial_words(trial.id), trial.stages.get(self._stage)
        if stage is None:
            hint = near_match(self._stage, trial.stages)
            raise UsageError(f"sweep.prune.stage: there is no stage {self._stage!r}.{hint}{where}")
        if not stage.grows or stage.from_folder:
            raise UsageError(
                f"sweep.prune.stage: halving needs a stage with `grows`, and {stage.name} has none.{where}"
            )
        if stage.name not in _leading_to(trial, self._metric_stage):
            raise UsageError(f"sweep.prune.stage: {self._sweep.metric} does not depend on {stage.name}.{where}")
        name = next((name for name in stage.grows if stage.args[name] is not None), stage.grows[0])
        if why := stage.cannot_grow.get(name):
            raise UsageError(f"sweep.prune: halving needs {stage.name} to grow, and it cannot: {why}{where}")
        return name

    def _whole_budget(self, trial: Trial) -> float:
        name = self._budget_name(trial)
        budget = trial.stages[self._stage].args[name]
        if name != self._name or not is_number(budget) or not 0 < budget < math.inf:
            raise UsageError(f"sweep.prune: halving needs the whole budget in {self.axis}.{trial_words(trial.id)}")
        return budget

    def _refuse_other_changes(self, whole: Trial, short: Trial | None, budget: float) -> None:
        """A shorter round may differ only in length, or each would train from the start, or for the wrong length."""
        if short is None or length_of(short.stages[self._stage]).value(self._name) != budget:
            raise UsageError(f"sweep.prune: halving sets {self.axis}, but sweep.cases sets or skips it again.")
        for name in _leading_to(whole, self._stage):
            if name not in short.stages or self._rest(short.stages[name]) != self._rest(whole.stages[name]):
                raise UsageError(
                    f"sweep.prune: {self._stage} cannot grow from round to round, because more of stages.{name} than "
                    f"its `grows` depends on {self.axis} or on ${{trial.id}}."
                )

    def _rest(self, stage: StageSpec) -> object:
        return split_length(stage, stage.identity(), stage.grows if stage.name == self._stage else ())[1]


def _leading_to(trial: Trial, last: str) -> list[str]:
    """That stage and all that it needs, in the order in which they run."""
    wanted = {last}
    for name, stage in reversed(trial.stages.items()):
        wanted.update(stage.needs if name in wanted else ())
    return [name for name, stage in trial.stages.items() if name in wanted and stage.scope == "trial"]
