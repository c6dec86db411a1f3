"""Tells the sweep's own settings from those of its Hydra apps, which need not be declared."""

import re
from collections.abc import Collection
from typing import Any

from orchestrator.plan.apps.arguments import is_app, with_argument
from orchestrator.plan.apps.words import is_replaced
from orchestrator.plan.config_files import Config
from orchestrator.plan.overrides import Override
from orchestrator.plan.references import leaves, named_in

_VALUES_FOR_TRIALS = re.compile(r"sweep\.(cases\.|params\.(.*\.)?\d+(\.|$))")
_OUR_INTERPOLATIONS = re.compile(r"\$\{\s*((out|first_out|service|sweep_dir):|trial\.id)")


class Routing:
    """A name is the sweep's if its files set it, choose it as a group or read it. Every other name is the apps'."""

    def __init__(self, config: Config, groups: Collection[str]) -> None:
        self.stages = [name for name, s in config["stages"].items() if is_app(s) and s.get("scope") != "sweep"]
        settings = leaves(config) if self.stages else ()
        texts = [(key, text) for key, text in settings if isinstance(text, str) and not _VALUES_FOR_TRIALS.match(key)]
        read = (name for key, text in texts for name in named_in(key, text.replace("\\${", "")))
        # Every sweep has a null `training_mode`, which only the built-in pipeline reads.
        declared = (key for key, value in config.items() if value is not None or key != "training_mode")
        self._own = {_head(name) for name in (*declared, *groups, *read, "services")}

    def is_apps(self, key: str) -> bool:
        return bool(self.stages) and _head(key) not in self._own and not is_replaced(key)

    def place(self, key: str) -> str:
        """Where a trial's config has the setting."""
        return f"stages.{self.stages[0]}.args.{key}" if self.is_apps(key) else key

    def passed_on(self, config: Config, override: Override) -> Config:
        name = ("~" if override.deletes else "+" * override.adds) + override.key
        for stage in self.stages:
            if is_app(config["stages"].get(stage)):
                config = with_argument(config, stage, name, _left_to_the_app(override.value))
        return config


def _head(key: str) -> str:
    return re.split(r"[./@]", key, maxsplit=1)[0]


def _left_to_the_app(value: Any) -> Any:
    """In `name=${model.name}`, the interpolation is of the app's config."""
    if isinstance(value, dict):
        return {key: _left_to_the_app(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_left_to_the_app, value))
    if isinstance(value, str) and not _OUR_INTERPOLATIONS.search(value):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value
