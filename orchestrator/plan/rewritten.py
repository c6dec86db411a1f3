"""Keeps a command from getting anything but what was typed: its words are restored, and other values refused."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.plan.config_files import Config, ConfigFiles
from orchestrator.plan.overrides import Override, assigned, dotted, has, lookup
from orchestrator.plan.plan import Trial
from orchestrator.plan.references import leaves, overlaps, reached, stage_keys
from orchestrator.plan.resolution import Resolved
from orchestrator.plan.spellings import NAME, Spelling

_TEXT_FIELDS = ("cmd", "args", "settings", "env", "inputs", "outputs", "version", "from", "metrics", "result")
_DECIMAL_ARGUMENT = re.compile(r"[:,] *(-?\d+\.\d+) *(?=[,}])")
_MOST_ERRORS = 12


def with_words_as_typed(config: Config, spellings: Iterable[Spelling], *, for_key: bool) -> Config:
    """A key holds an ordinary number in one spelling, so that 1e-4 and 0.0001 share a result."""
    for spelling in {s.key: s for s in spellings if s.is_command_word and s.is_of(lookup(config, s.key))}.values():
        if not (for_key and type(spelling.value) in (int, float) and spelling.doubt in ("none", "padded")):
            config = assigned(config, Override(spelling.key, (spelling.typed,), spelling.place))
    return config


def review_spellings(trials: list[Trial], spellings: Iterable[Spelling], files: ConfigFiles) -> list[str]:
    """Raises for what would reach a command changed. Returns notices for what most likely is the number."""
    open_ = [s for s in spellings if s.doubt != "none" and not s.is_command_word]
    built_in = files.built_in()
    errors = {s.advice(): None for s in open_ if s.key == NAME}
    notices: dict[str, None] = {}
    for trial in trials:
        if not (present := [s for s in open_ if s.is_of(lookup(trial.config, s.key))]):
            continue
        typed = {name for name in trial.stages if any(has(config, f"stages.{name}") for config in built_in)}
        by_own = {"root", "sweep.name"} | _passed_on(trial.config, trial.stages.keys() - typed)
        by_built_in = _passed_on(trial.config, typed)
        for spelling in present:
            key = spelling.key
            if overlaps(key, by_own):
                (notices if spelling.doubt == "padded" else errors)[spelling.advice()] = None
            elif not overlaps(key, by_built_in):
                continue
            elif spelling.doubt == "number" or spelling.is_spelt_twice:
                errors[spelling.advice()] = None
            # A declared setting has a type, which its stage checks.
            elif spelling.doubt != "padded" and not any(has(config, key) for config in built_in):
                (notices if spelling.doubt == "decimal" else errors)[spelling.advice()] = None
            open_ = [other for other in open_ if other is not spelling]
    if errors:
        raise UsageError("\n".join(list(errors)[:_MOST_ERRORS]))
    return list(notices)[:_MOST_ERRORS]


def refuse_respelt_arguments(place: str, config: Config) -> None:
    """OmegaConf reads a resolver's arguments as numbers too, so `${oc.env:PYTHON,3.10}` would give 3.1."""
    for key, text in leaves(config):
        for match in _DECIMAL_ARGUMENT.finditer(text) if isinstance(text, str) else ():
            before, typed = text[: match.start()], match[1]
            spelling = Spelling(key, typed, float(typed), f"{place}{key}", f"'{typed}'")
            if before.count("${") > before.count("}") and spelling.doubt == "decimal":
                raise UsageError(spelling.advice())


def refuse_nulls(trials: list[Trial], files: ConfigFiles, only: Collection[str] = ("",)) -> None:
    """Null passes no flag, so a built-in stage would go back to its default unasked."""
    built_in = files.built_in()
    defaults = {key: value for config in built_in for key, value in dotted(config)}
    allowed = {key for config in built_in for key in config.get("wiring", {}).get("may_be_null", ())}
    for key, written in defaults.items():
        if key in allowed or key.startswith(("stages.", "services.", "sweep.", "wiring.")) or not overlaps(key, only):
            continue
        default = defaults.get(written[2:-1]) if str(written).startswith("${") else written
        if default not in (None, [], {}) and any(_is_null(trial.config, key, written) for trial in trials):
            shown = written if isinstance(written, str) else json.dumps(written)
            raise UsageError(f"{key} cannot be null. Give it a value, or leave it out for its default, {shown}.")


def _is_null(config: Config, key: str, default: Any) -> bool:
    value = lookup(config, key)
    if isinstance(value, str) and value != default and value.startswith("${"):
        return Resolved(config).value(key) is None
    return value is None


def _passed_on(config: Config, stages: Iterable[str]) -> set[str]:
    return reached(config, [key for name in stages for key in stage_keys(config, name, _TEXT_FIELDS)], conditions=False)


def file_spellings(files: ConfigFiles, config: Config) -> list[Spelling]:
    """Those of the files read so far, under their keys in `config`. A group's file may be composed at any depth."""
    found = []
    for name in files.used:
        for spelling in files.spellings(name):
            if spelling.key != NAME and files.package(name):
                found += [replace(spelling, key=k) for k, _ in leaves(config) if f".{k}".endswith(f".{spelling.key}")]
            else:
                found.append(spelling)
    return found
