"""Resolves one trial's config, with OmegaConf's interpolations and ours."""

import functools
import glob
import os
import re
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from typing import Any

import omegaconf._utils
import omegaconf.base
import omegaconf.grammar_parser
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.argv import split_command
from orchestrator.plan.config_files import Config
from orchestrator.plan.overrides import Override, assigned, dotted, has, lookup
from orchestrator.plan.schema import Flag, entries, read, read_mapping
from orchestrator.plan.stage import STAGE_FIELDS, StageSpec, parse_stage
from orchestrator.plan.symbols import dereference, reference, symbol
from orchestrator.redaction import looks_secret

_REFERENCE = re.compile(r"\$\{\s*([\w.-]+)\s*\}")
_in_env: ContextVar[bool] = ContextVar("in_env", default=False)
_enabled: ContextVar[dict[str, bool]] = ContextVar("enabled")


class MissingValue(UsageError):
    """Something read a value that is `???`."""

    def __init__(self, place: str, key: str) -> None:
        super().__init__(f"{place}: {key} has no value. Give it one: {key}=VALUE")
        self.key = key


class Resolved:
    def __init__(self, config: Config) -> None:
        self.raw = config
        try:
            self._config = OmegaConf.create(config, flags={"no_deepcopy_set_nodes": True})
        except OmegaConfBaseException as error:
            raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from None

    def update(self, config: Config) -> None:
        """Changes to another trial's config in place, since building OmegaConf's tree anew takes far longer."""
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
            value = OmegaConf.select(self._config, key, throw_on_missing=True)
            if isinstance(value, Container):
                return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            raise self._explained(error, key) from None
        except RecursionError:
            raise UsageError(f"{key}: its interpolations refer to each other in a circle.") from None
        return value

    def enabled_stages(self) -> dict[str, bool]:
        given = {name: self._field(name, "enabled") for name in self.raw["stages"]}
        return {name: on is None or read(Flag, f"stages.{name}.enabled", on) for name, on in given.items()}

    def stage(self, name: str, enabled: dict[str, bool]) -> StageSpec:
        # What the resolvers are told holds in this copy of the context alone.
        context = copy_context()
        context.run(_enabled.set, enabled)
        # A stage with `from` runs nothing, so what its command would have read need not exist.
        wanted = ("from", "scope", "result") if context.run(self._field, name, "from") else STAGE_FIELDS
        mapping = {field: context.run(self._field, name, field) for field in wanted if field != "env"}
        context.run(_in_env.set, True)
        mapping["env"] = context.run(self._field, name, "env") if "env" in wanted else None
        return parse_stage(name, mapping)

    def _field(self, stage: str, field: str) -> Any:
        return self.value(f"stages.{stage}.{field}") if field in self.raw["stages"][stage] else None

    def _explained(self, error: OmegaConfBaseException, key: str) -> UsageError:
        place, message = error.full_key or key, str(error).splitlines()[0]
        if "MissingMandatoryValue" in message or message.startswith("Missing mandatory"):
            return MissingValue(place, message.rpartition(": ")[2])
        if found := re.search(r"Interpolation key '(.+)' not found", message):
            keys = [key for key, _ in dotted(self.raw) if not key.startswith("stages.")]
            message = f"${{{found[1]}}} names no setting.{near_match(found[1], keys, list_all=False)}"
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
        for field in ("cmd", "check"):
            if isinstance(command := lookup(config, origin(config, f"{place}.{field}")), str):
                # As words of a list, relative references are one level deeper than they were written.
                command = re.sub(r"(\$\{\s*)\.", r"\1..", command)
                stages[name][field] = split_command(f"{place}.{field}", command)
    return {**config, "stages": stages}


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


def slug(text: object) -> str:
    return re.sub(r"[^a-z0-9]+", "-", str(text).lower()).strip("-")


def _out(name: object = "") -> str:
    return symbol("out", str(name))


def _first_out(*names: str) -> str | None:
    enabled = _enabled.get({})
    for name in names:
        if name not in enabled:
            raise UsageError(f"there is no stage {name!r}.{near_match(name, enabled)}")
    return next((_out(name) for name in names if enabled[name]), None)


def _environment_variable(name: str, *default: object) -> str | None:
    if name not in os.environ and not default:
        raise UsageError(f"the environment variable {name} is not set.")
    if _in_env.get():
        return symbol("oc.env", reference(name, *default))
    if looks_secret(name):
        raise UsageError(f"{name} looks like a secret, and here it would be stored in the manifest. Pass it in `env`.")
    return None if default == (None,) and name not in os.environ else dereference(reference(name, *default))


def _local_paths(value: Any) -> list[str]:
    if isinstance(value, Container):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, dict | list):
        return [path for item in (value.values() if isinstance(value, dict) else value) for path in _local_paths(item)]
    if not isinstance(value, str) or "\0" in value:
        return []
    # A regular expression may look like a glob, so only one with a folder or an ending counts.
    candidates = [os.path.expanduser(text) for text in (value, value.rpartition(":")[0]) if text.strip("./")]  # noqa: PTH111
    return [
        text
        for text in candidates
        if os.path.lexists(text) or (re.search(r"/|\.\w+$", text) and next(glob.iglob(text, recursive=True), None))  # noqa: PTH207
    ][:1]


def _condition(value: object) -> bool:
    if isinstance(value, str):
        raise UsageError(f"a condition must be true, false or null, not {value!r}.")
    return bool(value)


RESOLVERS: dict[str, Callable[..., Any]] = {
    "out": _out,
    "first_out": _first_out,
    "trials": lambda: symbol("trials"),
    "sweep_dir": lambda: symbol("sweep_dir"),
    "slug": slug,
    "local_paths": _local_paths,
    "eq": lambda left, right: left == right,
    "if": lambda condition, then, otherwise: then if _condition(condition) else otherwise,
    "all": lambda *conditions: all(map(_condition, conditions)),
    "oc.env": _environment_variable,
    "now": functools.cache(time.strftime),
}


def register_resolvers() -> None:
    """Call it after composing, since Hydra registers some of these names too."""
    for name, resolver in RESOLVERS.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)


# OmegaConf parses an interpolation anew at each copy and reading, which would be most of the time that planning takes.
_parse_once = functools.lru_cache(maxsize=4096)(omegaconf.grammar_parser.parse)
for _module in (omegaconf.base, omegaconf._utils):
    vars(_module)["parse"] = _parse_once
