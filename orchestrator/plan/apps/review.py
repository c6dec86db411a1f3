"""Before anything runs, has each Hydra app compose the trials' overrides, and makes its config folders inputs."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.apps.arguments import name_in
from orchestrator.plan.apps.probe import App, CannotStart, command_text, probe
from orchestrator.plan.apps.routing import Routing
from orchestrator.plan.apps.words import override_word
from orchestrator.plan.argv import required_script
from orchestrator.plan.overrides import Override, dotted, has
from orchestrator.plan.plan import Trial
from orchestrator.plan.stage import StageSpec
from orchestrator.plan.trials import trial_words
from orchestrator.redaction import looks_secret

_MOST_COMBINATIONS = 200
"""Beyond these, a trial is composed only if one of its values is new."""
_MOST_ERRORS = 8


class Apps:
    """Remembers what it has asked, since each start of an app costs its imports."""

    def __init__(self, *, runs_elsewhere: bool) -> None:
        self.notices: list[str] = []
        self._runs_elsewhere = runs_elsewhere
        self._apps: dict[Hashable, App | None] = {}
        self._accepted: dict[Hashable, set[frozenset[str]]] = defaultdict(set)

    def settle(self, trials: list[Trial], *, check: bool = True) -> list[Trial]:
        by_app: dict[Hashable, list[tuple[Trial, StageSpec]]] = defaultdict(list)
        for trial, stage in _app_stages(trials):
            by_app[_app_of(stage)].append((trial, stage))
        for app, uses in by_app.items():
            self._ask(app, uses[0][1], self._unchecked(app, uses) if check else {})
        if not by_app:
            return trials
        return [replace(t, stages={name: self._with_inputs(s) for name, s in t.stages.items()}) for t in trials]

    def review(self, trials: list[Trial], overrides: Iterable[Override], routing: Routing) -> Iterator[str]:
        """Notices of overrides that do not reach an app, although they seem to."""
        stages = {stage.name: stage for _, stage in _app_stages(trials)}
        for override in overrides:
            key = override.key
            if routing.is_apps(key) and stages.keys().isdisjoint(routing.stages):
                yield f"{override.source} is for the Hydra app of stages.{routing.stages[0]}, which does not run."
            for stage in () if routing.is_apps(key) else stages.values():
                app = self._apps.get(_app_of(stage))
                if app and (has(app.config, key) or key in app.groups) and name_in(stage.args, key) is None:
                    yield (
                        f"{key} is a setting of the sweep, so `{command_text(stage)}` does not get it. "
                        f"To set the app's own, write {stage.place}.args.{key}=VALUE."
                    )

    def _unchecked(
        self, app: Hashable, uses: list[tuple[Trial, StageSpec]]
    ) -> dict[frozenset[str], tuple[Trial, StageSpec]]:
        accepted = self._accepted[app]
        new: dict[frozenset[str], tuple[Trial, StageSpec]] = {}
        words = set[str]().union(*accepted)
        for trial, stage in uses:
            shape = _shape(stage)
            if shape not in accepted and shape not in new and (len(new) < _MOST_COMBINATIONS or shape - words):
                new[shape] = trial, stage
                words |= shape
        return new

    def _ask(self, key: Hashable, stage: StageSpec, new: dict[frozenset[str], tuple[Trial, StageSpec]]) -> None:
        if key in self._apps and not (new and self._apps[key]):
            return
        self._apps[key] = None
        script = required_script(stage.cmd)
        # It would be checked in one launch and not in another, and its key would differ.
        if any("\0" in word for word in stage.cmd) or (
            script and script not in stage.scripts and stage.version is None
        ):
            self.notices.append(f"{stage.place}: its cmd depends on a stage's files, so its overrides go unchecked.")
            return
        try:
            app, errors = probe(stage, [own.args for _, own in new.values()])
        except CannotStart as error:
            if not self._runs_elsewhere:
                raise UsageError(f"{stage.place}: {error}") from None
            self.notices.append(f"{stage.place}: its overrides go unchecked, since on this machine {error}")
            return
        self._apps[key] = app
        if unkeyed := [name for name in app.variables if name not in stage.env and not looks_secret(name)]:
            self.notices.append(
                f"{stage.place}: the app's config reads the environment's {', '.join(unkeyed)}, and another value "
                f"there reruns nothing. Where it should, set it in the stage, as with "
                f"{stage.place}.env.{unkeyed[0]}=VALUE, or override {app.variables[unkeyed[0]]}."
            )
        found: dict[str, str] = {}
        for (shape, (trial, own)), message in zip(new.items(), errors, strict=True):
            if message is None:
                self._accepted[key].add(shape)
            else:
                found.setdefault(f"{own.place}: {_explained(message, own, app, trial)}", trial_words(trial.id))
        if found:
            raise UsageError("\n".join(line + where for line, where in list(found.items())[:_MOST_ERRORS]))

    def _with_inputs(self, stage: StageSpec) -> StageSpec:
        app = self._apps.get(_app_of(stage)) if stage.hydra else None
        return replace(stage, inputs=tuple(dict.fromkeys([*stage.inputs, *app.inputs]))) if app else stage


def _app_stages(trials: list[Trial]) -> Iterator[tuple[Trial, StageSpec]]:
    return ((trial, stage) for trial in trials for stage in trial.stages.values() if stage.hydra)


def _app_of(stage: StageSpec) -> Hashable:
    """What tells one app from another. Other variables may differ in every trial, and hardly change its settings."""
    return stage.cmd, stage.env.get("PYTHONPATH")


def _shape(stage: StageSpec) -> frozenset[str]:
    """Hydra takes any number where it takes another of that type, so a search's trials are composed once."""
    typed = {name: type(value)(1) if type(value) in (int, float) else value for name, value in stage.args.items()}
    return frozenset(override_word(name, value) for name, value in typed.items())


def _explained(message: str, stage: StageSpec, app: App, trial: Trial) -> str:
    command = f"`{command_text(stage)}`"
    if found := re.search(r"Could not override '([^']+)'", message):
        key = found[1]
        known = {name.rsplit(".", up)[0]: None for name, _ in dotted(app.config) for up in range(name.count(".") + 1)}
        if key in app.groups or key in known:
            return f"{command} has no {key!r} with these choices of its groups. To add it, write +{key}."
        ours = [name for name, _ in dotted(trial.config) if not name.startswith("stages.")]
        hint = near_match(key, [*known, *app.groups, *ours], list_all=False)
        if sum(other.hydra for other in trial.stages.values()) > 1:
            hint += f" For one app alone, write stages.NAME.args.{key}."
        return f"{command} has no setting {key!r}.{hint} To add it, write +{key}."
    if (found := re.search(r"Could not find '([^']+)/([^'/]+)'", message)) and found[1] in app.groups:
        return f"{command} has no {found[1]} config {found[2]!r}.{near_match(found[2], app.groups[found[1]])}"
    details = re.sub(r"Config search path:.*|\n\s+(full_key|reference_type|object_type)[^\n]*", "", message, flags=re.S)
    return f"{command} refuses its overrides: {' '.join(details.split())[:500]}"
