"""Drafts a sweep for a `@hydra.main` app, from the config that it composes and from what its function returns."""

import ast

from orchestrator.plan.apps.probe import App, probe
from orchestrator.plan.overrides import dotted
from orchestrator.plan.stage import StageSpec
from orchestrator.scaffold.draft import UNSET, Draft, goal_of, knob_among, metric_among
from orchestrator.scaffold.source import Source, returned

_MOST_OPTIONS = 4
_MOST_IDEAS = 4
_SEARCH_TRIALS = 20


def draft_for_app(source: Source) -> Draft:
    stage = StageSpec(source.stage, tuple(source.command()), hydra=True)
    app, _ = probe(stage)
    draft = Draft(fields={"hydra": (True, "its own settings and groups need no declaring here")})
    draft.notes.append(f"{source.path} is a Hydra app. Any of its settings can be an axis, or go on the command line.")
    _choose_axes(draft, app, stage)
    _choose_metric(draft, app, source)
    draft.notes.append("Trials run side by side, so each must write its files to Hydra's output folder.")
    for key, value in dotted(app.config):
        if value == UNSET and key not in draft.params:
            draft.args[key] = UNSET, "the app has no default"
    return draft


def _choose_axes(draft: Draft, app: App, stage: StageSpec) -> None:
    values = dict(dotted(app.config))
    groups = {group: options for group, options in app.groups.items() if group in app.choices and options[1:]}
    if own := app.sweeper.get("params"):
        draft.params = {key: (str(value), "") for key, value in own.items()}
        draft.notes.append("The axes are those of its hydra.sweeper.params.")
        if any("interval(" in str(value) for value in own.values()):
            draft.sweep["search"] = {"method": "tpe", "trials": app.sweeper.get("n_trials", _SEARCH_TRIALS)}, ""
    elif knob := knob_among(values, rates_only=bool(groups)):
        draft.vary(knob, values[knob])
    for group in (group for group in app.unchosen if group not in draft.params):
        options = app.groups.get(group.partition("@")[0], [app.choices[group]])
        draft.params[group] = options[:_MOST_OPTIONS], "the app has no default"
    # Another model or data set may cost far more than the default, so those are only suggested.
    small = [group for group, options in groups.items() if len(options) <= _MOST_OPTIONS and group not in draft.params]
    group = next((group for group in small if not draft.params or "optim" in group), "")
    if group and not own and _composes(stage, draft, group, groups[group]):
        draft.params[group] = groups[group], "a config group"
        draft.notes.append(f"It tries each {group}: {', '.join(groups[group])}.")
    others = [group for group in groups if group not in draft.params]
    draft.ideas = {group: groups[group][:_MOST_OPTIONS] for group in others[:_MOST_IDEAS]}
    if not draft.params:
        draft.notes.append("No setting is an obvious one to try, so it has one trial. Add axes under sweep.params.")


def _composes(stage: StageSpec, draft: Draft, group: str, options: list[str]) -> bool:
    """An option may lack the setting that another axis sets."""
    axes = {key: values[0] for key, (values, _) in draft.params.items()}
    return not any(probe(stage, [axes | {group: option} for option in options])[1])


def _choose_metric(draft: Draft, app: App, source: Source) -> None:
    function = source.hydra_function()
    expressions = list(returned(function.body if function else ()))
    if not expressions:
        draft.notes.append(
            f"Its function returns nothing, so the trials are not ranked. Let it return a number, and add "
            f"`metric: {source.stage}.value` and `goal: min` under `sweep`."
        )
        return
    last = expressions[-1]
    declared = {"minimize": "min", "maximize": "max"}.get(str(app.sweeper.get("direction")))
    if key := metric_among(source.keys_of(last)):
        draft.rank_by(f"{source.stage}.{key}", f"the {key} that it returns", goal_of(key))
    elif isinstance(last, ast.Tuple | ast.List) and last.elts:
        draft.rank_by(f"{source.stage}.value_0", "the first value that it returns", goal_of(ast.unparse(last.elts[0])))
    else:
        draft.rank_by(f"{source.stage}.value", "the number that it returns", declared or goal_of(ast.unparse(last)))
