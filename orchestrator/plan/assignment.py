"""Sets values in a composed config, and refuses keys that nothing would read."""

import re
from collections.abc import Iterator
from typing import Any

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.composer import Config
from orchestrator.plan.overrides import Override
from orchestrator.plan.resources import RESOURCE_FIELDS
from orchestrator.plan.stage import STAGE_FIELDS

ABSENT: Any = object()


def lookup(config: Any, key: str) -> Any:
    for part in key.split("."):
        if isinstance(config, list) and part.isdigit() and int(part) < len(config):
            config = config[int(part)]
        elif isinstance(config, dict) and part in config:
            config = config[part]
        else:
            return ABSENT
    return config


def dotted(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, under dotted keys."""
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def assigned(config: Config, override: Override) -> Config:
    """A config with the override applied. The original is untouched, and shares what did not change."""
    parts = override.key.split(".")
    if override.key in ("sweep", "stages", "cluster") and not isinstance(override.value, dict):
        raise UsageError(f"{override.source}: {override.key} is a section, which cannot be removed or replaced.")

    def descend(node: Any, depth: int) -> Any:
        part, here = parts[depth], ".".join(parts[:depth])
        if isinstance(node, list) and part.isdigit() and int(part) < len(node):
            copy: Any = list(node)
            index: Any = int(part)
        elif isinstance(node, dict) or node is None:
            copy, index = dict(node or {}), part
            if part not in copy:
                _refuse_unknown(config, override, parts[: depth + 1], list(copy))
                copy[part] = None
        else:
            raise UsageError(f"{override.source}: {here} is {node!r}, which has no {part!r}.")
        if depth < len(parts) - 1:
            copy[index] = descend(copy[index], depth + 1)
        elif override.deletes:
            del copy[index]
        else:
            copy[index] = _merged(copy[index], override.value)
        return copy

    result: Config = descend(config, 0)
    return result


def mentions(config: Any, key: str, *, or_below: bool = True) -> bool:
    """Whether an interpolation reads the key."""
    end = r"[\s}.,\[]" if or_below else r"[\s},]"
    return re.search(rf"\$\{{\s*(\.*|oc\.select:\s*){re.escape(key)}{end}", repr(config)) is not None


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict) and new:
        return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}
    return new


def _refuse_unknown(config: Config, override: Override, path: list[str], siblings: list[str]) -> None:
    match path:
        case ["stages", _, _]:
            siblings = list(STAGE_FIELDS)
        case ["stages", _, "resources", _]:
            siblings = list(RESOURCE_FIELDS)
        case ["stages", _, "env", _] | ["stages", _, "resources", "custom", _]:
            siblings = []
    documented = not siblings or path[-1] in siblings
    if override.deletes or not (documented or override.adds or mentions(config, override.key)):
        prefix = "".join(f"{part}." for part in path[:-1])
        hint = near_match(path[-1], siblings, list_all=False).replace("mean ", f"mean {prefix}")
        raise UsageError(
            f"{override.source}: there is no setting {'.'.join(path)!r}."
            + (hint or f" To add it, write +{override.key}.")
        )
