"""The built-in training stages that a sweep's `training_mode` does not run: their settings, and their names."""

from collections.abc import Iterator

from orchestrator.plan.config_files import Config, ConfigFiles
from orchestrator.plan.overrides import dotted
from orchestrator.plan.plan import Trial

_MODES = {"rl": "full", "dpo": "preference"}
_MOST_NAMED = 6
_DPO_COMMANDS = {"dpo": "workers.dpo", "dpo_reference": "workers.dpo_reference", "check_dpo": "workers.check"}


def displaced_files(config: Config, files: ConfigFiles) -> set[str]:
    """A sweep may be older than the built-in DPO, and have a stage or a section of its own by those names."""
    shipped = {name for stage in _DPO_COMMANDS if (name := f"stage/{stage}") in files.loaded and files.is_shipped(name)}
    if not shipped or config.get("training_mode") == "preference":
        return set()
    given = dict(dotted(config))
    commands = ((given.get(f"stages.{stage}.cmd"), ["python", "-m", ours]) for stage, ours in _DPO_COMMANDS.items())
    has_own_stage = any(command not in (None, ours) for command, ours in commands)
    passes_section = any("${dpo}" in text for name, (_, text) in files.loaded.items() if not files.is_shipped(name))
    return shipped if has_own_stage or passes_section else set()


def review_modes(trials: list[Trial], files: ConfigFiles) -> Iterator[str]:
    """Not an error, since one sweep file may serve several modes."""
    for stage, mode in _MODES.items():
        shipped = next((config[stage] for config in files.built_in() if stage in config), None)
        if shipped is None or any(stage in t.stages or t.config.get("training_mode") == mode for t in trials):
            continue
        if not any(stage in trial.config.get("stages", ()) for trial in trials):  # It has stepped aside.
            continue
        defaults = dict(dotted({stage: shipped}))
        given = (pair for trial in trials for pair in dotted({stage: trial.config.get(stage) or shipped}))
        if changed := list(dict.fromkeys(key for key, value in given if value != defaults.get(key))):
            named = ", ".join(changed[:_MOST_NAMED]) + f" and {len(changed) - _MOST_NAMED} more" * bool(
                changed[_MOST_NAMED:]
            )
            yield f"Only training_mode={mode} runs the stage {stage}, so these have no effect: {named}."
