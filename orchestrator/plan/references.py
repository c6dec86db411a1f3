"""Which settings a config reads, as its interpolations tell without being resolved."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from orchestrator.plan.config_files import Config

# A name ends where another interpolation begins, so `${sizes.${size}}` reads all of `sizes`.
_NAME = re.compile(
    r"\$\{(?=\s*(?:oc\.(?:select|deprecated|dict\.\w+):\s*['\"]?)?(\.*)([^\s$:,{}'\"]*)\s*(\$\{|[},'\"]))"
)
_SERVICE = re.compile(r"\$\{\s*service:\s*([\w-]*)")
_CONDITION = re.compile(r"\$\{(?:if:\s*\$\{[\w.]+\}|all:(?:[\s,]*\$\{[\w.]+\})+)")
_WHOLE = re.compile(r"\$\{\s*([\w.-]+)\s*\}")


def leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Under dotted keys, in which the items of a list have their numbers."""
    if not isinstance(node, dict | list) or not node:
        yield key, node
        return
    for name, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield from leaves(value, f"{key}.{name}" if key else str(name))


def overlaps(key: str, others: Iterable[str]) -> bool:
    """Whether the key is one of the others, or above or below one. The empty key is the whole config."""
    return any(not o or f"{key}.".startswith(f"{o}.") or o.startswith(f"{key}.") for o in others)


def named_in(key: str, text: str) -> Iterator[str]:
    """The keys that the interpolations in the value of `key` read."""
    yield from (f"services.{name}".rstrip(".") for name in _SERVICE.findall(text))
    for dots, name, end in _NAME.findall(text):
        parts = re.split(r"[.\[\]]+", name)
        parts = parts[:-1] if end == "${" else parts
        yield ".".join(filter(None, [*(key.split(".")[: -len(dots)] if dots else ()), *parts]))


def reached(config: Config, starts: Iterable[str], *, conditions: bool = True) -> set[str]:
    """`starts`, and all that they read in turn. Without `conditions`, not what only decides an `if`."""
    found, todo = set(), list(starts)
    while todo:
        if (key := todo.pop()) in found:
            continue
        found.add(key)
        for place, value in leaves(*_nearest(config, key)):
            if isinstance(value, str) and "${" in value:
                todo += named_in(place, value if conditions else _CONDITION.sub("", value))
    return found


def stage_keys(config: Config, name: str, fields: Iterable[str] | None = None) -> list[str]:
    """Where a stage starts to read. Of a section that it takes as `settings`, not the names that `args` replace."""
    stage = config["stages"][name]
    if not isinstance(stage, dict):
        return [f"stages.{name}"]
    keys = [f"stages.{name}.{field}" for field in fields or stage if field in stage]
    section, args = section_of(stage), stage.get("args")
    if section and isinstance(args, dict) and f"stages.{name}.settings" in keys:
        node, place = _nearest(config, section)
        if place == section and isinstance(node, dict) and node:
            keys.remove(f"stages.{name}.settings")
            keys += [f"{section}.{setting}" for setting in node if setting not in args]
    return keys


def section_of(stage: Any) -> str | None:
    """The section that a stage takes whole, as in `settings: ${train}`."""
    found = isinstance(stage, dict) and _WHOLE.fullmatch(str(stage.get("settings")))
    return found[1] if found else None


def read_keys(config: Config) -> set[str]:
    """What the orchestrator or any stage reads, enabled or not."""
    stages = config.get("stages")
    starts = [key for name in stages for key in stage_keys(config, name)] if isinstance(stages, dict) else []
    return reached(config, ["root", "sweep", "cluster", *starts])


def _nearest(config: Config, key: str) -> tuple[Any, str]:
    """The value at the key and its place, or else the interpolation above it that stands for a whole section."""
    node: Any = config
    parts = key.split(".") if key else []
    for depth, part in enumerate(parts):
        if isinstance(node, str):
            return node, ".".join(parts[:depth])
        names = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
        node = next((value for name, value in names if str(name) == part), None)
    return node, key
