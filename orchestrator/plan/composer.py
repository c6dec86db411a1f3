"""Composes a sweep with Hydra, once for each combination of config groups."""

import copy
import difflib
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import OmegaConf

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.apps.arguments import with_flat_arguments
from orchestrator.plan.apps.probe import probe
from orchestrator.plan.apps.routing import Routing
from orchestrator.plan.config_files import BASE, Config, ConfigFiles
from orchestrator.plan.modes import displaced_files
from orchestrator.plan.overrides import Override, assigned, dotted, has, is_sweep_wide, lookup, mentions
from orchestrator.plan.resolution import Resolved, register_resolvers, with_commands_split
from orchestrator.plan.schema import flattened, read_mapping

_PRIMARY = "_primary_"
_PICKED = "_picked_"
"""Holds a list of hand-picked trials while Hydra composes, since a list cannot be merged into a mapping."""


@dataclass(frozen=True)
class Composition:
    config: Config
    choices: dict[str, object]
    """The option chosen in each config group."""
    primary: Config
    group_overrides: list[str]
    """These two are what Hydra was given."""


class Composer:
    """A sweep's config under any list of overrides, whether they choose config groups or set values."""

    def __init__(self, sweep: str, saved_files: Mapping[str, str]) -> None:
        self.files = files = ConfigFiles(saved_files)
        self.name = f"sweep/{sweep}"
        if not files.exists(self.name):
            hint = near_match(sweep, files.options("sweep"))
            raise UsageError(f"There is no sweep {sweep!r} in ./sweeps or among the shipped ones.{hint}")
        self._chosen_twice: set[str] = set()
        self._compositions: dict[tuple[tuple[str, str | None], ...], Composition] = {}
        self._groups: dict[str, bool] = {}
        self._displaced: set[str] = set()
        self._plain = self.composition([])
        self.routing = Routing(self._plain.config, self._plain.choices)
        if not saved_files:
            self._refuse_options_as_values()
        register_resolvers()

    def composition(self, overrides: list[Override]) -> Composition:
        groups = {}
        for override in overrides:
            if self.chooses_group(override):
                groups[override.key] = None if override.deletes or override.value is None else str(override.value)
                self.refuse_unknown_options(override.source, override.key, groups[override.key])
        key = tuple(sorted(groups.items()))
        if key not in self._compositions:
            self._displaced = set()
            found = self._compose(groups)
            self._displaced = displaced_files(found.config, self.files)
            self._compositions[key] = self._compose(groups) if self._displaced else found
        return self._compositions[key]

    def with_overrides(self, overrides: list[Override]) -> Config:
        config = self.composition(overrides).config
        for override in overrides:
            if self.routing.is_apps(override.key):
                config = self.routing.passed_on(config, override)
            elif not self.chooses_group(override):
                config = assigned(config, override)
        return config

    def options(self, group: str) -> list[str]:
        """For `glob(...)`, of the sweep's group or of its Hydra app's."""
        return self._groups_of_app.get(group, []) if self.routing.is_apps(group) else self.files.options(group)

    @cached_property
    def _groups_of_app(self) -> dict[str, list[str]]:
        name, config = self.routing.stages[0], self._plain.config
        started = {field: value for field, value in config["stages"][name].items() if field in ("cmd", "env", "hydra")}
        resolved = Resolved(with_commands_split({**config, "stages": {name: started}}))
        return probe(resolved.stage(name, {name: True}))[0].groups

    def defaults_list(self, overrides: list[Override]) -> list[tuple[str, str | None, str | None]]:
        """Each config's name, package and parent, in the order in which Hydra merges them."""
        found = self.composition(overrides)
        listed = self._loader(found.primary).compute_defaults_list(_PRIMARY, found.group_overrides, RunMode.MULTIRUN)
        return [
            (name, entry.package, None if entry.parent in (_PRIMARY, "<root>") else entry.parent)
            for entry in listed.defaults
            if (name := entry.config_path) and name != _PRIMARY and not name.startswith("hydra/")
        ]

    def sweep_wide(self, overrides: list[Override]) -> list[Override]:
        """Those that sweep-wide settings may depend on, and that hold before any axis has a value."""
        single = [override for override in overrides if not override.is_axis]
        config = self.composition(single).config
        return [o for o in single if self.chooses_group(o) or is_sweep_wide(o.key) or o.adds or has(config, o.key)]

    def differing_keys(self, trials: list[list[Override]]) -> set[str]:
        first = dict(dotted(self.with_overrides(trials[0])))
        differing: set[str] = set()
        for overrides in trials[1:]:
            other = dict(dotted(self.with_overrides(overrides)))
            differing.update(key for key, value in first.items() if key not in other or other[key] != value)
        return differing

    def refuse_unknown_options(self, place: str, group: str, options: Any) -> None:
        for option in flattened(options):
            if option is not None and not self.files.exists(f"{group}/{option}"):
                hint = near_match(option, self.files.options(group))
                if group == "model":
                    hint += " For any Hub id or local folder, set model.id."
                raise UsageError(f"{place}: there is no {group} config {option!r}.{hint}")

    def chooses_group(self, override: Override) -> bool:
        key = override.key
        if self.routing.is_apps(key):
            return False
        if key not in self._groups:
            # A sweep's own plain `model: resnet` is a value, although a group of that name is shipped.
            is_value = key in self._plain.config and not isinstance(self._plain.config[key], dict)
            is_own_value = is_value and key not in self._plain.choices
            self._groups[key] = key != "sweep" and "." not in key and not is_own_value and self.files.is_group(key)
        return self._groups[key] and not isinstance(override.value, dict)

    def _refuse_options_as_values(self) -> None:
        """`budget: smoke` would replace the section with a word, or be replaced by it."""
        for name, (config, _) in self.files.loaded.items():
            for key, value in config.items() if name.startswith("sweep/") else ():
                is_word = isinstance(value, str) and "${" not in value and value != "???"
                if is_word and self.files.is_group(key) and f"${{{key}." in repr(self._plain.config):
                    place = f"{self.files.describe(name)}: {key}"
                    self.refuse_unknown_options(place, key, value)
                    raise UsageError(
                        f"{place} is a config group. Choose it in the file's defaults list, as `- /{key}: {value}`, "
                        f"or on the command line, as {key}={value}."
                    )

    def _compose(self, groups: dict[str, str | None]) -> Composition:
        """`groups` are chosen in place of, or beside, those of the sweep's defaults list."""
        added: list[str] = []
        # Hydra wants `+` for a group that no defaults list names, and `override` for one that two of them name.
        # Users should not have to know which is which, so each such complaint is met and the composition retried.
        while True:
            try:
                return self._run_hydra(groups, added)
            except MissingConfigException as error:
                raise self._no_such_config(error.missing_cfg_file or "") from None
            except HydraException as error:
                unlisted = re.search(r"Could not override '([^'@]+)'", str(error))
                twice = re.search(r"Multiple values for (\S+)\.|(\S+) appears more than once", str(error))
                if unlisted and unlisted[1] in groups and unlisted[1] not in added:
                    added.append(unlisted[1])
                elif twice and (twice[1] or twice[2]) not in self._chosen_twice:
                    self._chosen_twice.add(twice[1] or twice[2])
                else:
                    cause = str(error) or str(error.__cause__).splitlines()[0]
                    raise UsageError(f"{self.files.describe(self.name)}: {cause}") from None
            except (ValueError, TypeError, RecursionError) as error:
                raise UsageError(f"{self.files.describe(self.name)}: defaults: {error}") from None

    def _loader(self, primary: Config) -> ConfigLoaderImpl:
        _Source.composer, _Source.primary = self, primary
        return ConfigLoaderImpl(create_config_search_path(f"{_Source.scheme()}://"))

    def _run_hydra(self, groups: dict[str, str | None], added: list[str]) -> Composition:
        primary = {"defaults": [BASE, *({group: groups[group]} for group in added), self.name]}
        loader = self._loader(primary)
        overrides = [f"{group}={option!r}" if option else f"~{group}" for group, option in groups.items()]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # As a multirun, so that a group left as ??? for an axis to fill is no error.
            composed = loader.load_configuration(_PRIMARY, overrides, RunMode.MULTIRUN)
        config: Any = OmegaConf.to_container(composed)
        hydra = config.pop("hydra")
        if isinstance(params := config["sweep"].get("params"), dict) and _PICKED in params:
            if (last := list(params)[-1]) != _PICKED:
                raise UsageError(
                    f"sweep.params.{last}: the sweep that this one extends lists whole trials. List them here too, "
                    f"or give the axis on the command line."
                )
            config["sweep"]["params"] = params[_PICKED]
        choices = {k: v for k, v in hydra["runtime"]["choices"].items() if not k.startswith("hydra/")}
        return Composition(with_flat_arguments(config), choices, primary, overrides)

    def read(self, name: str) -> tuple[Config, dict[str, str | None]]:
        """A config file as Hydra should see it, and its header."""
        config, text = self.files.load(name)
        if name in self._displaced:
            return {}, {"package": "_global_"}
        if not name.startswith("sweep/"):
            return config, {"package": "_global_"} if name == BASE else ConfigSource._get_header_dict(text[:512])
        config = copy.deepcopy(config)
        for section in ("sweep", "stages", "cluster"):
            config[section] = read_mapping(f"{self.files.describe(name)}: {section}", config.get(section))
        params = config["sweep"].get("params")
        params = {_PICKED: params} if isinstance(params, list) else read_mapping("sweep.params", params)
        match config.pop("hydra", None):
            case {"sweeper": {"params": dict(hydras)}}:
                params = {**hydras, **params}
        config["sweep"]["params"] = params
        if isinstance(defaults := config.get("defaults"), list):
            entries = [self._absolute(entry) for entry in defaults if "hydra/" not in str(entry)]
            config["defaults"] = sorted(entries, key=lambda entry: str(entry).startswith("{'override "))
        return config, {"package": "_global_"}

    def _absolute(self, entry: Any) -> Any:
        """A sweep is itself a member of a group, but its defaults name top-level groups, with or without a slash."""
        if not isinstance(entry, dict) or len(entry) != 1:
            return entry
        [(key, option)] = entry.items()
        *keywords, group = str(key).split()
        group = group.lstrip("/")
        if group in self._chosen_twice and "override" not in keywords:
            keywords.append("override")
        return {" ".join([*keywords, f"/{group}"]): option}

    def _no_such_config(self, name: str) -> UsageError:
        group, _, option = name.rpartition("/")
        if not self.files.is_group(group):
            return UsageError(f"There is no config group {group!r}." + near_match(group, self.files.groups()))
        return UsageError(f"There is no {group} config {option!r}." + near_match(option, self.files.options(group)))


class _Source(ConfigSource):
    """Hydra makes its sources itself, so what this one serves is set on the class."""

    composer: ClassVar[Composer]
    primary: ClassVar[Config]

    @staticmethod
    def scheme() -> str:
        return "orchestrator"

    def load_config(self, config_path: str) -> ConfigResult:
        name = config_path.removesuffix(".yaml")
        header: dict[str, str | None] = {"package": None}
        config, header = (self.primary, header) if name == _PRIMARY else self.composer.read(name)
        return ConfigResult(
            provider=self.provider, path=self.full_path(), config=OmegaConf.create(config), header=header
        )

    def is_group(self, config_path: str) -> bool:
        return self.composer.files.is_group(config_path)

    def is_config(self, config_path: str) -> bool:
        return config_path == _PRIMARY or self.composer.files.exists(config_path.removesuffix(".yaml"))

    def available(self) -> bool:
        return True

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return self.composer.files.options(config_path)


SourcesRegistry.instance().register(_Source)


def refuse_misspelt_keys(composer: Composer, config: Config) -> None:
    """Hydra would accept a typo as a new setting. It is a key close to one beside it, that nothing has or reads."""
    others = [other for name, (other, _) in composer.files.loaded.items() if name != composer.name]
    known = {part for other in others for key, _ in dotted(other) for part in key.split(".")}
    known |= {"defaults", "hydra", *composer.files.groups()}
    for key, _ in dotted(composer.files.load(composer.name)[0]):
        parts = key.split(".")
        new = next((depth for depth, part in enumerate(parts) if part not in known), None)
        if new is None or parts[0] in ("stages", "services", "sweep", "cluster", "hydra"):
            continue
        ancestors = [".".join(parts[:depth]) for depth in range(1, new + 1)]
        path = ".".join(parts[: new + 1])
        if mentions(config, path) or any(mentions(config, ancestor, or_below=False) for ancestor in ancestors):
            continue
        parent: Any = lookup(config, ancestors[-1]) if ancestors else {**config, "defaults": None}
        siblings = known.intersection(parent) if isinstance(parent, dict) else set()
        if matches := difflib.get_close_matches(parts[new], sorted(siblings), n=1, cutoff=0.75):
            file, suggestion = composer.files.describe(composer.name), ".".join([*parts[:new], matches[0]])
            raise UsageError(f"{file}: nothing reads {path!r}. Did you mean {suggestion}?")
