"""From an invocation to a plan."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from omegaconf import OmegaConf

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.added import Added
from orchestrator.plan.apps.review import Apps
from orchestrator.plan.checks import Hardware, run_checks
from orchestrator.plan.composer import Composer, refuse_misspelt_keys
from orchestrator.plan.grid import listed_settings, read_grid, with_listed_values
from orchestrator.plan.overrides import ABSENT, Override, dotted, has, parse_override
from orchestrator.plan.plan import UNSUGGESTED, Addition, Invocation, Params, Plan, Trial
from orchestrator.plan.resolution import Resolved, refuse_swept_values
from orchestrator.plan.review import Review, refuse_secrets_in, review_slurm
from orchestrator.plan.schema import Text, expecting, read
from orchestrator.plan.settings import read_cluster, read_settings
from orchestrator.plan.submitit import refuse_submitit
from orchestrator.plan.trial_builder import LABELS, TrialBuilder, label_of
from orchestrator.plan.trials import Case, matches, params_text, read_assignments, read_cases, trial_ids, trial_words
from orchestrator.plan.wiring import (
    refuse_colliding_outputs,
    refuse_uneven_best_stages,
    refuse_unprunable,
    with_overlaps,
)


@dataclass(frozen=True)
class _Point:
    """A combination of the axes' values, with all the overrides that its trial gets."""

    params: Params
    overrides: list[Override]
    amendments: Sequence[str] = ()
    """Those that it has from `add`, until it has its own."""


class Planner:
    """`settings`, `root` and `cluster` are known at once. `plan` depends on what is found in the latter two."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._composer = Composer(invocation.sweep, invocation.files)
        given = [parse_override(text, self._composer.options) for text in invocation.overrides]
        self._is_saved = bool(invocation.files)
        if not self._is_saved:
            refuse_secrets_in(given)
        self._listed = listed_settings(self._composer.composition([]).config["sweep"].get("params"))
        given = [
            replace(o, values=(list(o.values),), is_axis=False) if o.is_axis and o.key in self._listed.values() else o
            for o in given
        ]
        wide = self._composer.with_overrides(self._composer.sweep_wide(given))
        if not self._is_saved:
            refuse_submitit(given, self._composer.files)
        resolved = Resolved(wide)
        self.settings = read_settings(resolved, invocation.sweep)
        self.root: str = read(Annotated[Text, expecting("a folder", bool)], "root", resolved.value("root"))
        self.cluster, self.slurm = read_cluster(resolved)
        on_slurm = review_slurm(self._composer, given, self.slurm, self.cluster.gpus)
        params, zipped = with_listed_values(wide["sweep"].get("params"), resolved, given), resolved.value("sweep.zip")
        self._grid = read_grid(params, zipped, given, self._composer.options, invocation.axes)
        self.axes = axes = self._grid.axes
        if self.settings.search:
            self._grid.refuse_search()
        self._cases = read_cases(wide["sweep"].get("cases"))
        self._without_gpus = read_assignments("sweep.without_gpus", wide["sweep"].get("without_gpus"))
        self._command_line = [override for override in given if all(override.key != axis.key for axis in axes)]
        self._notices = dict.fromkeys(() if self._is_saved else [*self._grid.notices, *on_slurm])
        self._apps = Apps(runs_elsewhere=self.cluster.address is not None or self.slurm is not None)
        self.review = Review(self._composer, self._apps, self._cases, axes, LABELS.values())
        self._fallback: list[Override] = []
        self._builder = TrialBuilder(self._composer, self._notify)
        self._hardware: Callable[[], Hardware] = Hardware
        self._ids: dict[str, str] = {}
        self._take_additions(invocation.added)
        try:
            own = read_grid(params, zipped, [], self._composer.options, {})
        except UsageError:  # Its zipped axes fit only with those of the command line.
            own = read_grid(params, None, [], self._composer.options, {})
        declared, self._group_size = own.axes, own.group_size(self.settings.average_over)
        for case in () if own.is_picked else self._cases:  # A hand-picked trial may leave a setting as it is.
            for key in case.when.keys() & {axis.key for axis in declared}:
                values = [value for axis in (*declared, *axes) if axis.key == key for value in axis.values]
                if not any(matches(value, case.when[key]) for value in values):
                    self._notify(f"{case.place} applies to no trial: {key} is never {case.when[key]!r}.")

    def locate(
        self,
        has_gpus: Callable[[], bool],
        hardware: Callable[[], Hardware],
        earlier_ids: Mapping[str, str],
    ) -> None:
        """Tell it of the cluster and of the trials' ids in the root, before anything is planned."""
        self._builder.has_gpus, self._hardware, self._ids = has_gpus, functools.cache(hardware), dict(earlier_ids)
        given = {override.key for override in (*self._command_line, *self.axes)}
        fallback = [override for override in self._without_gpus if override.key not in given]
        applies = self._invocation.without_gpus
        if applies is None:
            applies = bool(fallback) and self.cluster.address is None and not has_gpus()
        if applies:
            self._fallback = fallback
            changes = " ".join(f"{override.key}={override.value}" for override in fallback)
            where = "The Slurm job" if self.slurm else "This machine"
            self._notify(f"{where} has no GPU, so the sweep runs with {changes}.")

    @property
    def composer(self) -> Composer:
        return self._composer

    def first_overrides(self) -> tuple[Params, list[Override]]:
        """Of the first trial that no case skips, without building its stages."""
        for point in filter(None, map(self._point, self._grid.first_points())):
            return point.params, point.overrides
        raise UsageError("sweep.cases: every trial is skipped.")

    @property
    def added(self) -> list[Params]:
        """The points that `add` has given the sweep."""
        return self._added.points

    def keep_additions(self, last: Invocation) -> None:
        """The same launch command again, as after a crash, keeps what `add` gave it and the config still allows."""
        if self._is_saved or not last.added:
            return
        if (last.sweep, sorted(last.overrides)) != (self._invocation.sweep, sorted(self._invocation.overrides)):
            self._notify("This is another command than the last launch's, so it leaves out what `add` gave that.")
            return
        self._take_additions(last.added)
        self._take_additions(self._added.for_a_new_launch(self._can_plan))

    def _take_additions(self, additions: list[Addition]) -> None:
        self._invocation = replace(self._invocation, added=additions)
        self._added = Added(additions, self._composer.options, self._listed)
        if (search := self.settings.search) and (budget := self._added.search_trials) > search.trials:
            self.settings = self.settings.model_copy(update={"search": search.model_copy(update={"trials": budget})})

    def _can_plan(self, params: Params) -> bool:
        try:
            if point := self._point(params):
                self._apps.settle([self._builder.build("added", params, point.overrides)])
        except UsageError as error:
            self._notify(f"A trial that `add` gave the sweep is left out: {error}")
            return False
        return True

    def plan(self, points: Iterable[Params] | None = None, probes: Iterable[Params] = ()) -> Plan:
        """`points` are the axes' values in each trial. By default, every combination and those that were added."""
        points = [*self._grid.points(), *self.added] if points is None else points
        chosen = self._points({params_text(params): params for params in points}.values())
        if not chosen:
            raise UsageError("sweep.cases: every trial is skipped.")
        everything = list({params_text(point.params): point for point in (*chosen, *self._points(probes))}.values())
        trials = list(self._trials(everything, suggested=len(chosen)))
        self._check(trials, everything)
        trials = self._apps.settle(trials)
        self._notify(*self._apps.notices)
        if not self._is_saved:
            self._notify(*self.review.of_launch(trials, self._command_line, self._builder.spellings))
        trials, findings = run_checks(trials, self._hardware, self._watched())
        inherited = {t.id: list(p.amendments) for t, p in zip(trials, chosen, strict=False) if p.amendments}
        invocation = replace(
            self._invocation,
            files=self._composer.files.used,
            axes=self._grid.columns(),
            zipped=self._grid.zipped,
            without_gpus=bool(self._fallback),
            amendments=inherited | self._invocation.amendments,
        )
        shown = OmegaConf.to_yaml(self._composer.with_overrides([*self._fallback, *self._command_line]))
        planned = with_overlaps(trials[: len(chosen)])
        self._ids.update((params_text(trial.params), trial.id) for trial in planned)
        return Plan(invocation, self.settings, planned, shown, list(self._notices), trials[len(chosen) :], findings)

    def plan_more(
        self,
        plan: Plan,
        points: Iterable[Params],
        validate: Callable[[Trial], None] = lambda _: None,
        like: Sequence[str] | None = None,
    ) -> Plan:
        """The new trials alone, with the invocation of all. `validate` may refuse them before the slow checks.

        `like` names, for each point, the trial whose amendments it takes. None may be skipped then.
        """
        chosen, known, added = self._points(points), plan.invocation.amendments, {}
        if like is not None and len(like) != len(chosen):
            raise UsageError("sweep.cases skips a trial that halving has to run.")
        ids = trial_ids([(point.params, self._model_id(point)) for point in chosen], self._ids)
        for trial_id, other in zip(ids, like or [UNSUGGESTED] * len(ids), strict=True):
            added[trial_id] = list(dict.fromkeys([*known.get(other, []), *known.get(trial_id, [])]))
        planned = [
            self._trial_of(trial_id, point, added[trial_id]) for trial_id, point in zip(ids, chosen, strict=True)
        ]
        everything = with_overlaps([*plan.trials, *self._apps.settle(planned)])
        trials = everything[len(plan.trials) :]
        for trial in trials:
            validate(trial)
        refuse_colliding_outputs(everything)
        # Without the cards' details, for which a check may take long to try the driver.
        trials, _ = run_checks(trials, lambda: replace(self._hardware(), gpus=[]), self._watched())
        self._ids.update((params_text(trial.params), trial.id) for trial in trials)
        invocation = replace(plan.invocation, amendments=known | {name: own for name, own in added.items() if own})
        return replace(plan, invocation=invocation, trials=trials)

    def plan_earlier(self, plan: Plan, points: Iterable[Params]) -> Plan:
        """Adds those of the points that the present config can still describe, whichever axes they had."""
        planned, earlier = {params_text(trial.params) for trial in plan.trials}, []
        for text, params in {params_text(params): params for params in points}.items():
            with contextlib.suppress(UsageError):
                if text not in planned and (point := self._point(params)):
                    earlier.append(self._builder.build(self._ids[text], params, point.overrides))
        invocation = replace(plan.invocation, files=self._composer.files.used)
        earlier = self._apps.settle(earlier, check=False)
        earlier = with_overlaps([*plan.trials, *earlier])[len(plan.trials) :]
        return replace(plan, invocation=invocation, earlier=earlier, group_size=self._group_size)

    def _notify(self, *notices: str) -> None:
        self._notices.update(dict.fromkeys(notices))

    def _watched(self) -> dict[str, str]:
        return {asha.stage: asha.metric} if (asha := self.settings.asha) else {}

    def skips(self, params: Params) -> bool:
        return self._point(params) is None

    def _points(self, points: Iterable[Params]) -> list[_Point]:
        return [point for params in points if (point := self._point(params))]

    def _trials(self, points: list[_Point], *, suggested: int) -> Iterator[Trial]:
        """The points after the first `suggested` are a search's future, which reruns amend as one."""
        ids = trial_ids([(point.params, self._model_id(point)) for point in points], self._ids)
        for number, (trial_id, point) in enumerate(zip(ids, points, strict=True)):
            name = trial_id if number < suggested else UNSUGGESTED
            yield self._trial_of(trial_id, point, self._invocation.amendments.get(name, list(point.amendments)))

    def _trial_of(self, trial_id: str, point: _Point, amendments: list[str]) -> Trial:
        try:
            return self._builder.amended(trial_id, point.params, point.overrides, amendments)
        except UsageError as error:
            raise UsageError(f"{error}{trial_words(trial_id)}") from None

    def _point(self, params: Params) -> _Point | None:
        known = {override.key: override for override in (*self._command_line, *self.axes)}
        added, amendments = self._added.given_to(params)
        known |= {o.key: replace(o, adds=o.adds or known.get(o.key, o).adds) for o in added}
        axes = [
            replace(known.get(key, Override(key, (), key)), values=(params[key],), is_axis=False, deletes=False)
            for key in dict.fromkeys([*(axis.key for axis in self.axes if axis.key in params), *params])
        ]
        command_line = [override for override in self._command_line if override.key not in params]
        before_cases = [*self._fallback, *axes, *command_line]
        cases = [
            case
            for case in self._cases
            if all(matches(self._value(case, key, params, before_cases), case.when[key]) for key in case.when)
        ]
        if any(case.skip for case in cases):
            return None
        from_cases = [override for case in cases for override in case.overrides]
        return _Point(params, [*self._fallback, *axes, *from_cases, *command_line], amendments)

    def _value(self, case: Case, key: str, params: Params, overrides: list[Override]) -> Any:
        choices = self._composer.composition(overrides).choices
        if key in choices:
            self._composer.refuse_unknown_options(f"{case.place}.when", key, case.when[key])
            return choices[key]
        if key in params:
            return params[key]
        config = self._composer.with_overrides(overrides)
        if has(config, place := self._composer.routing.place(key)):
            return Resolved(config).value(place)
        if place != key and any(axis.key == key for axis in self.axes):
            return ABSENT  # A hand-picked trial leaves it to the app.
        keys = [*params, *(name for name, _ in dotted(config))]
        hint = near_match(key, keys, list_all=False)
        hint += " A case sees only those of an app's settings that are axes or in its args." * (place != key)
        raise UsageError(f"{case.place}.when: there is no setting {key!r}.{hint}")

    def _model_id(self, point: _Point) -> str | None:
        if {"model", "model.id"}.isdisjoint(point.params):
            return None
        return label_of(Resolved(self._composer.with_overrides(point.overrides)), "model.id")

    def _check(self, trials: list[Trial], chosen: list[_Point]) -> None:
        refuse_misspelt_keys(self._composer, trials[0].config)
        names = list(dict.fromkeys(name for trial in trials for name in trial.stages))
        if not all(trial.stages for trial in trials):
            raise UsageError("stages: the sweep has none. Add `stages:` to its file, or `- /pipeline: posttrain`.")
        metric_stage = (self.settings.metric or "").partition(".")[0]
        if metric_stage and metric_stage not in trials[0].config["stages"] and metric_stage not in names:
            raise UsageError(f"sweep.metric: there is no stage {metric_stage!r}.{near_match(metric_stage, names)}")
        axes = dict.fromkeys([*trials[0].params, *(axis.key for axis in self.axes)])
        for key in self.settings.average_over:
            if key not in axes:
                raise UsageError(f"sweep.average_over: {key!r} is not an axis.{near_match(key, axes)}")
        refuse_uneven_best_stages(trials)
        if sweep_stages := [n for n, stage in trials[0].stages.items() if stage.scope == "sweep" and not stage.of_best]:
            swept = self._composer.differing_keys([point.overrides for point in chosen]).union(axes)
            refuse_swept_values(trials[0].config, swept, sweep_stages)
        if self.settings.asha:
            refuse_unprunable(self.settings.asha, trials)
        refuse_colliding_outputs(trials)
