"""Names the settings of a built-in training stage that no trial's `training_mode` runs."""

from collections.abc import Iterator

from orchestrator.plan.config_files import ConfigFiles
from orchestrator.plan.overrides import dotted
from orchestrator.plan.plan import Trial

_MODES = {"rl": "full", "dpo": "preference"}
_MOST_NAMED = 6


def review_modes(trials: list[Trial], files: ConfigFiles) -> Iterator[str]:
    """Not an error, since one sweep file may serve several modes."""
    for stage, mode in _MODES.items():
        shipped = next((config[stage] for config in files.built_in() if stage in config), None)
        if shipped is None or any(stage in t.stages or t.config.get("training_mode") == mode for t in trials):
            continue
        defaults = dict(dotted({stage: shipped}))
        given = (pair for trial in trials for pair in dotted({stage: trial.config.get(stage) or shipped}))
        if changed := list(dict.fromkeys(key for key, value in given if value != defaults.get(key))):
            named = ", ".join(changed[:_MOST_NAMED]) + f" and {len(changed) - _MOST_NAMED} more" * bool(
                changed[_MOST_NAMED:]
            )
            yield f"Only training_mode={mode} runs the stage {stage}, so these have no effect: {named}."
