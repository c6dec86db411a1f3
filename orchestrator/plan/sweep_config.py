"""A sweep's config under any list of overrides, whether they choose config groups or set values."""

from collections.abc import Mapping
from typing import Any

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.assignment import ABSENT, assigned, dotted, lookup
from orchestrator.plan.composer import Composer, Composition, Config
from orchestrator.plan.config_files import ConfigFiles
from orchestrator.plan.fields import flattened
from orchestrator.plan.overrides import Override, parse_override
from orchestrator.plan.resolvers import register_resolvers
from orchestrator.plan.settings import is_sweep_wide


class SweepConfig:
    def __init__(self, sweep: str, saved_files: Mapping[str, str]) -> None:
        self.files = ConfigFiles(saved_files)
        self.composer = Composer(self.files, sweep)
        self._plain = self.composer.compose({})
        self._groups: dict[str, bool] = {}
        register_resolvers()

    def parse(self, text: str) -> Override:
        return parse_override(text, self.files.options)

    def composition(self, overrides: list[Override]) -> Composition:
        groups = {}
        for override in overrides:
            if self._chooses_group(override):
                groups[override.key] = None if override.deletes or override.value is None else str(override.value)
                self.refuse_unknown_options(override.source, override.key, groups[override.key])
        return self.composer.compose(groups)

    def with_overrides(self, overrides: list[Override]) -> Config:
        config = self.composition(overrides).config
        for override in overrides:
            if not self._chooses_group(override):
                config = assigned(config, override)
        return config

    def sweep_wide(self, overrides: list[Override]) -> list[Override]:
        """Those that sweep-wide settings may depend on, and that hold before any axis has a value."""
        single = [override for override in overrides if not override.is_axis]
        config = self.composition(single).config
        return [o for o in single if self._chooses_group(o) or is_sweep_wide(o.key) or o.adds or _has(config, o.key)]

    def differing_keys(self, trials: list[list[Override]]) -> set[str]:
        first = dict(dotted(self.with_overrides(trials[0])))
        differing: set[str] = set()
        for overrides in trials[1:]:
            other = dict(dotted(self.with_overrides(overrides)))
            differing.update(key for key, value in first.items() if other.get(key, ABSENT) != value)
        return differing

    def refuse_unknown_options(self, place: str, group: str, options: Any) -> None:
        for option in flattened(options):
            if option is not None and not self.files.exists(f"{group}/{option}"):
                hint = near_match(option, self.files.options(group))
                if group == "model":
                    hint += " For any Hub id or local folder, set model.id."
                raise UsageError(f"{place}: there is no {group} config {option!r}.{hint}")

    def _chooses_group(self, override: Override) -> bool:
        key = override.key
        if key not in self._groups:
            # A sweep's own plain `model: resnet` is a value, although a group of that name is shipped.
            value = lookup(self._plain.config, key)
            is_own_value = key not in self._plain.choices and value is not ABSENT and not isinstance(value, dict)
            self._groups[key] = key != "sweep" and "." not in key and not is_own_value and self.files.is_group(key)
        return self._groups[key] and not isinstance(override.value, dict)


def _has(config: Config, key: str) -> bool:
    return lookup(config, key) is not ABSENT
