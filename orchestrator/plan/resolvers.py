"""The interpolations that sweep files may use, beside OmegaConf's own."""

import functools
import glob
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import omegaconf._utils
import omegaconf.base
import omegaconf.grammar_parser
from omegaconf import Container, OmegaConf

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.environment import dereference, looks_secret, reference
from orchestrator.plan.symbols import symbol

_in_env: ContextVar[bool] = ContextVar("in_env", default=False)
_enabled: ContextVar[dict[str, bool]] = ContextVar("enabled")


@contextmanager
def resolving(enabled: dict[str, bool], *, in_env: bool = False) -> Iterator[None]:
    tokens = _enabled.set(enabled), _in_env.set(in_env)
    try:
        yield
    finally:
        _enabled.reset(tokens[0])
        _in_env.reset(tokens[1])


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


_RESOLVERS: dict[str, Callable[..., Any]] = {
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
RESOLVER_NAMES = tuple(_RESOLVERS)


def register_resolvers() -> None:
    """Call it after composing, since Hydra registers some of these names too."""
    for name, resolver in _RESOLVERS.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)


# OmegaConf parses an interpolation anew at each copy and reading, which would be most of the time that planning takes.
_parse_once = functools.lru_cache(maxsize=4096)(omegaconf.grammar_parser.parse)
for _module in (omegaconf.base, omegaconf._utils):
    vars(_module)["parse"] = _parse_once
