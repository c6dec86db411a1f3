"""The functions that a sweep file can call in its interpolations, such as `${out:}` and `${if:}`."""

import functools
import glob
import os
import re
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from omegaconf import Container, OmegaConf

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.symbols import dereference, reference, symbol
from orchestrator.redaction import looks_secret

IN_ENV: ContextVar[bool] = ContextVar("in_env", default=False)
"""Whether a stage's `env` is being resolved, where a variable is named and not yet read."""
ENABLED_STAGES: ContextVar[dict[str, bool]] = ContextVar("enabled")
"""For each stage of the trial that is being resolved, whether it runs."""


def slug(text: object) -> str:
    return re.sub(r"[^a-z0-9]+", "-", str(text).lower()).strip("-")


def _out(name: object = "") -> str:
    return symbol("out", str(name))


def _first_out(*names: str) -> str | None:
    enabled = ENABLED_STAGES.get({})
    for name in names:
        if name not in enabled:
            raise UsageError(f"there is no stage {name!r}.{near_match(name, enabled)}")
    return next((_out(name) for name in names if enabled[name]), None)


def _environment_variable(name: str, *default: object) -> str | None:
    if name not in os.environ and not default:
        raise UsageError(f"the environment variable {name} is not set.")
    if IN_ENV.get():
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


def _files_in(folder: object, patterns: Iterable[str]) -> list[str]:
    if not isinstance(folder, str) or not folder.strip() or "\0" in folder:
        return []
    base = Path(os.path.expanduser(folder))  # noqa: PTH111 - a Path raises for an unknown user
    return sorted({str(path) for pattern in patterns for path in base.glob(pattern)})


def _largest(*values: object) -> float | None:
    numbers = [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]
    # Anything else is passed on, for the stage's own check to name.
    others: list[Any] = [value for value in values if value is not None and value not in numbers]
    return others[0] if others else max(numbers, default=None)


def _condition(value: object) -> bool:
    if isinstance(value, str):
        raise UsageError(f"a condition must be true, false or null, not {value!r}.")
    return bool(value)


def _has(value: Any, *words: str) -> bool:
    if isinstance(value, Container):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, dict | list):
        return any(_has(item, *words) for item in (value.values() if isinstance(value, dict) else value))
    return value in words


RESOLVERS: dict[str, Callable[..., Any]] = {
    "out": _out,
    "first_out": _first_out,
    "trials": lambda: symbol("trials"),
    "sweep_dir": lambda: symbol("sweep_dir"),
    "service": lambda name: symbol("service", str(name)),
    "port": lambda: symbol("port"),
    "host": lambda: symbol("host"),
    "slug": slug,
    "max": _largest,
    "local_paths": _local_paths,
    "files_in": _files_in,
    "has": _has,
    "eq": lambda left, right: left == right,
    "if": lambda condition, then, otherwise: then if _condition(condition) else otherwise,
    "all": lambda *conditions: all(map(_condition, conditions)),
    "oc.env": _environment_variable,
    "now": functools.cache(time.strftime),
}
