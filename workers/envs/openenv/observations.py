"""Makes text of what an OpenEnv server observes."""

from collections.abc import Callable
from typing import Any

from workers.data.cells import is_empty, text_of
from workers.envs.user_code import load_reference
from workers.stage.errors import StageError, near_match
from workers.stage.files import JsonObject

Describe = Callable[[JsonObject], str]


def describer(shown: list[str] | str | None, schemas: JsonObject) -> Describe:
    """`shown` is `task.environment.observation`."""
    if isinstance(shown, str):
        return _by_hook(shown)
    known = {
        name
        for kind in ("observation", "reset_observation")
        for name in (schemas.get(kind) or {}).get("properties", ())
    }
    for name in shown or ():
        if name not in known:
            hint = near_match(name, known) or f". It has {', '.join(sorted(known))}."
            raise StageError(f"task.environment.observation: the server's observation has no field {name!r}{hint}")
    return lambda observation: _as_text(observation, shown)


def _by_hook(reference: str) -> Describe:
    hook = load_reference(reference)

    def describe(observation: JsonObject) -> str:
        if not isinstance(text := hook(observation), str):
            raise StageError(f"{reference} must return text, and returned {type(text).__name__}")
        return text

    return describe


def _as_text(observation: JsonObject, shown: list[str] | None) -> str:
    """Metadata is left out, since environments keep their answers there."""
    if shown is None and {"tool_name", "result"} <= observation.keys():
        return _tool_result(observation)
    names = shown or [name for name in observation if name != "metadata"]
    if len(names) == 1:
        return text_of(observation.get(names[0]))
    return "\n".join(f"{name}: {text_of(observation[name])}" for name in names if not is_empty(observation.get(name)))


def _tool_result(observation: JsonObject) -> str:
    result: Any = observation["result"]
    if error := observation.get("error"):
        return f"Error: {error['message']}"
    if isinstance(result, dict) and isinstance(parts := result.get("content"), list):
        return "\n".join(part["text"] if "text" in part else f"({part.get('type')}, not shown)" for part in parts)
    return text_of(result)
