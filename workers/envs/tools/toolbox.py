"""Loads what `task.tools` names: functions, and at most one class, whose public methods are tools."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

from workers.envs.tools.references import HOOKS
from workers.envs.tools.tool import Tool
from workers.envs.user_code import load_reference
from workers.stage.errors import StageError
from workers.stage.files import JsonObject


@dataclass(frozen=True)
class Toolbox:
    tools: dict[str, Tool]
    kind: type | None
    """The class, of which each episode has an instance."""

    @property
    def schemas(self) -> list[JsonObject]:
        return [tool.schema for tool in self.tools.values()]

    def has_hook(self, name: str) -> bool:
        return callable(getattr(self.kind, name, None)) and name not in self.tools


def load_toolbox(references: Sequence[str]) -> Toolbox:
    named = [pair for reference in references for pair in _members(reference)]
    classes = [each for _, each in named if isinstance(each, type)]
    if len(classes) > 1:
        raise StageError(f"task.tools takes one class, not {' and '.join(each.__name__ for each in classes)}")
    found = [Tool(each, name) for name, each in named if not isinstance(each, type)]
    found += [tool for kind in classes for tool in _methods(kind)]
    tools: dict[str, Tool] = {}
    for tool in found:
        if tools.setdefault(tool.name, tool) is not tool:
            raise StageError(f"task.tools has two tools named {tool.name}. Rename one")
    if not tools:
        raise StageError(f"there is no tool in {', '.join(references)}. A class's tools are its public methods")
    return Toolbox(tools, classes[0] if classes else None)


def _members(reference: str) -> Iterator[tuple[str, Any]]:
    """A name may stand for a list, such as the one that TRL was given."""
    target = load_reference(reference)
    for each in target if isinstance(target, list | tuple) else [target]:
        if not (callable(each) and (name := getattr(each, "__name__", "")).isidentifier()):
            raise StageError(f"{reference} must be a function, a class or a list of them, and has {each!r:.60}")
        yield name, each


def _methods(kind: type) -> Iterator[Tool]:
    if needed := _required(kind):
        raise StageError(f"{kind.__name__} is created with no arguments, so give {needed[0]} a default")
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
        bound = function if is_static else MethodType(function, object())
        # With arguments, such as a ticket's number, `close` is a tool like any other.
        is_hook = name in HOOKS and not (name == "close" and _required(bound))
        if is_hook and name == "get_reward" and (needed := _required(bound)):
            raise StageError(f"{kind.__name__}.get_reward is called with no arguments, so it cannot take {needed[0]}")
        if not is_hook and not name.startswith("_"):
            yield Tool(bound, name, is_method=True)


def _required(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
