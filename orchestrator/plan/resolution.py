"""Resolves one trial's config, with OmegaConf's interpolations and ours."""

import functools
import os
import re
from collections.abc import Collection, Iterable
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path
from typing import Any

import omegaconf._utils
import omegaconf.base
import omegaconf.grammar_parser
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.apps.arguments import name_in, split_key
from orchestrator.plan.argv import split_command
from orchestrator.plan.config_files import Config
from orchestrator.plan.overrides import Override, assigned, dotted, has, lookup
from orchestrator.plan.resolvers import ENABLED_STAGES, IN_ENV, RESOLVERS
from orchestrator.plan.schema import Flag, entries, read, read_mapping
from orchestrator.plan.services import without_services
from orchestrator.plan.stage import SERVICE_FIELDS, STAGE_FIELDS, ServiceSpec, StageSpec, parse_spec

_REFERENCE = re.compile(r"\$\{\s*([\w.-]+)\s*\}")


class MissingValue(UsageError):
    """Something read a value that is `???`."""

    def __init__(self, place: str, key: str) -> None:
        super().__init__(f"{place}: {key} has no value. Give it one: {key}=VALUE")
        self.key = key


class Resolved:
    def __init__(self, config: Config) -> None:
        self.raw = config
        self._services: dict[str, ServiceSpec | None] = {}
        try:
            self._config = OmegaConf.create(config, flags={"no_deepcopy_set_nodes": True})
        except OmegaConfBaseException as error:
            raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from None

    def update(self, config: Config) -> None:
        """Changes to another trial's config in place, since building OmegaConf's tree anew takes far longer."""
        self._services = {}
        if not _has_same_keys(self.raw, config):
            self._config = Resolved(config)._config
        else:
            try:
                _update(self._config, self.raw, config)
            except OmegaConfBaseException:
                self.raw = {}  # Half updated, so of no use to the next config either.
                self._config = Resolved(config)._config
        self.raw = config

    def value(self, key: str) -> Any:
        """None if there is no such key."""
        try:
            if (found := split_key(self.raw, key)) and has(self.raw, key):  # OmegaConf would split its name.
                args = self._config.stages[found[0]].args
                value = args[name_in(lookup(self.raw, f"stages.{found[0]}.args"), found[1])]
            else:
                value = OmegaConf.select(self._config, key, throw_on_missing=True)
            if isinstance(value, Container):
                return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            raise self._explained(error, key) from None
        except RecursionError:
            raise UsageError(f"{key}: its interpolations refer to each other in a circle.") from None
        return value

    def text(self, place: str, text: str) -> Any:
        """The value of an interpolation at a place that no dotted key leads to."""
        try:
            return Resolved({**self.raw, "_text_": text}).value("_text_")
        except UsageError as error:
            raise UsageError(str(error).replace("_text_", place)) from None

    def shown(self, key: str, enabled: dict[str, bool]) -> Any:
        """The value as a stage would get it, if those are the stages that run."""
        context = copy_context()
        context.run(ENABLED_STAGES.set, enabled)
        return context.run(self.value, key)

    def enabled_stages(self) -> dict[str, bool]:
        given = {name: self._field("stages", name, "enabled") for name in self.raw["stages"]}
        return {name: on is None or read(Flag, f"stages.{name}.enabled", on) for name, on in given.items()}

    def stage(self, name: str, enabled: dict[str, bool]) -> StageSpec:
        # A stage with `from` runs nothing, so what its command would have read need not exist.
        runs = not self._fields("stages", name, ["from"], enabled)["from"]
        wanted = STAGE_FIELDS if runs else ("from", "scope", "result")
        stage = parse_spec(StageSpec, name, self._fields("stages", name, wanted, enabled))
        named = sorted(service for kind, service in stage.symbols() if kind == "service")
        for service in named:
            if service not in self._services:
                self._services[service] = self._service(service, stage.place, enabled)
        if disabled := [service for service in named if self._services[service] is None]:
            stage = without_services(stage, disabled)
            for service in disabled:
                if ("service", service) in stage.symbols() or not self._field("services", service, "optional"):
                    raise UsageError(f"{stage.place}: it uses ${{service:{service}}}, but that is not enabled.")
        return replace(stage, services=tuple(filter(None, map(self._services.get, named)))) if named else stage

    def _service(self, name: str, user: str, enabled: dict[str, bool]) -> ServiceSpec | None:
        """None if it is disabled. Until a stage names one, `services` is a setting like any other."""
        place, services = f"services.{name}", entries(read_mapping("services", self.raw.get("services")))
        if name not in services:
            raise UsageError(f"{user}: there is no service {name!r} under `services`.{near_match(name, services)}")
        if name in enabled:
            raise UsageError(f"{place}: a stage has that name too. Rename one of them.")
        read_mapping(place, services[name], SERVICE_FIELDS)
        if (on := self._field("services", name, "enabled")) is not None and not read(Flag, f"{place}.enabled", on):
            return None
        return parse_spec(ServiceSpec, name, self._fields("services", name, SERVICE_FIELDS, enabled))

    def _fields(self, section: str, name: str, wanted: Collection[str], enabled: dict[str, bool]) -> Config:
        # What the resolvers are told holds in this copy of the context alone.
        context = copy_context()
        context.run(ENABLED_STAGES.set, enabled)
        mapping = {field: context.run(self._field, section, name, field) for field in wanted if field != "env"}
        context.run(IN_ENV.set, True)
        mapping["env"] = context.run(self._field, section, name, "env") if "env" in wanted else None
        return mapping

    def _field(self, section: str, name: str, field: str) -> Any:
        return self.value(f"{section}.{name}.{field}") if field in self.raw[section][name] else None

    def _explained(self, error: OmegaConfBaseException, key: str) -> UsageError:
        place, message = error.full_key or key, str(error).splitlines()[0]
        if "MissingMandatoryValue" in message or message.startswith("Missing mandatory"):
            return MissingValue(place, message.rpartition(": ")[2])
        if found := re.search(r"Interpolation key '(.+)' not found", message):
            keys = [key for key, _ in dotted(self.raw) if not key.startswith("stages.")]
            message = f"${{{found[1]}}} names no setting.{near_match(found[1], keys, list_all=False)}"
        elif found := re.search(r"node `?([\w.-]+)`? is not a container", message):
            return UsageError(
                f"{found[1]}: expected a group of settings. Set one of them, as in {found[1]}.NAME=VALUE."
            )
        elif found := re.search(r"Unsupported interpolation type (\S+)", message):
            message = f"there is no resolver {found[1]!r}.{near_match(found[1], RESOLVERS)}"
        return UsageError(f"{place}: {re.sub('^.*UsageError raised while resolving interpolation: ', '', message)}")


def _has_same_keys(old: Any, new: Any) -> bool:
    return isinstance(old, dict) and isinstance(new, dict) and list(old) == list(new)


def _update(node: Any, old: Config, new: Config) -> None:
    for key, value in new.items():
        if value is old[key]:
            continue
        if _has_same_keys(old[key], value):
            _update(node[key], old[key], value)
        elif repr(value) != repr(old[key]):
            node[key] = value


def with_commands_split(config: Config) -> Config:
    stages = {}
    for name, stage in entries(read_mapping("stages", config.get("stages"))).items():
        place = f"stages.{name}"
        stages[name] = dict(read_mapping(place, stage, STAGE_FIELDS))
        if "." in name:
            raise UsageError(f"{place}: a stage's name cannot have a dot.")
        stages[name] |= _split_commands(config, place)
    if not isinstance(services := config.get("services"), dict) or "service:" not in repr(config):
        return {**config, "stages": stages}
    split = {n: s | _split_commands(config, f"services.{n}") for n, s in services.items() if isinstance(s, dict)}
    return {**config, "stages": stages, "services": services | split}


def _split_commands(config: Config, place: str) -> Config:
    split = {}
    for field in ("cmd", "check"):
        if isinstance(command := lookup(config, origin(config, f"{place}.{field}")), str):
            # As words of a list, relative references are one level deeper than they were written.
            split[field] = split_command(f"{place}.{field}", re.sub(r"(\$\{\s*)\.", r"\1..", command))
    return split


def origin(config: Config, key: str) -> str:
    """Where a value is really set: `stages.rl.settings.seed` is `rl.seed` if `settings` is `${rl}`."""
    parts = key.split(".")
    for _ in range(32):
        for depth in range(1, len(parts) + 1):
            value = lookup(config, ".".join(parts[:depth]))
            found = isinstance(value, str) and _REFERENCE.fullmatch(value)
            if found and has(config, found[1]):
                parts = [*found[1].split("."), *parts[depth:]]
                break
        else:
            break
    return ".".join(parts)


def refuse_swept_values(config: Config, swept: Iterable[str], stages: Iterable[str]) -> None:
    """Resolves sweep stages with every value that differs between trials taken away."""
    for key in ("trial.id", *sorted(swept, reverse=True)):
        if has(config, key):
            config = assigned(config, Override(key, ("???",), key))
    resolved = Resolved(config)
    for name in stages:
        try:
            resolved.stage(name, dict.fromkeys(config["stages"], True))
        except MissingValue as error:
            raise UsageError(
                f"stages.{name} has scope: sweep, so it cannot use {error.key}, which differs between trials. "
                "Read it from the file ${trials:}."
            ) from None


def refuse_own_results(config: Config, stages: Iterable[StageSpec], sweep: Path) -> None:
    """A launch replaces its sweep's links and best/, so `${files_in:}` would find something else there on a rerun."""
    for stage in stages:
        if not stage.inputs or "files_in:" not in repr(config["stages"][stage.name].get("inputs")):
            continue
        for path in (Path(text).absolute() for text in stage.inputs if "\0" not in text):
            if not any(above.resolve() == sweep.resolve() for above in path.parents):
                continue
            link = next((above for above in path.parents if above.parent.parent.name == "trials"), None)
            lasting = f"the result's own folder, {os.path.relpath(link.resolve())}" if link else "a copy of that folder"
            raise UsageError(
                f"{stage.place}: it reads {os.path.relpath(path)}, which this launch of {sweep.name} would replace. "
                f"Launch under another name, with sweep.name=NAME, or give {lasting}."
            )


def register_resolvers() -> None:
    """Call it after composing, since Hydra registers some of these names too."""
    for name, resolver in RESOLVERS.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)


# OmegaConf parses an interpolation anew at each copy and reading, which would be most of the time that planning takes.
_parse_once = functools.lru_cache(maxsize=4096)(omegaconf.grammar_parser.parse)
for _module in (omegaconf.base, omegaconf._utils):
    vars(_module)["parse"] = _parse_once
