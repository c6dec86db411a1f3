"""Splits a saved conversation into its prompt and the steps of the episode. Any stage may have written it."""

from collections.abc import Iterator

from orchestrator.formatting import text
from orchestrator.records import Json
from orchestrator.report.blocks import Fact

_MOST_STEPS = 40
_MOST_CHARACTERS = 600


def opening_of(row: Json) -> list[Json]:
    """The messages before the model's first reply."""
    messages = _messages(row)
    return messages[: _start(messages)]


def context_of(opening: list[Json]) -> str:
    """All of it but its last message, which is the prompt."""
    offered = [_function(tool).get("name") for message in opening for tool in _listed(message.get("tools"))]
    paragraphs = [f"tools: {', '.join(map(text, offered))}"] * bool(offered)
    paragraphs += [f"{step.label}: {step.value}" for message in opening[:-1] for step in _steps(message, 2000)]
    return text("\n\n".join(paragraphs), 4000)


def steps_of(row: Json) -> list[Fact]:
    """What was said and called from the model's first reply on, but for the text that is the row's `reply`."""
    messages = _messages(row)
    played = messages[_start(messages) :]
    if played and played[-1].get("role") == "assistant" and played[-1].get("content") == row["reply"]:
        played[-1] = played[-1] | {"content": ""}
    steps = [step for message in played for step in _steps(message, _MOST_CHARACTERS)]
    if len(steps) <= _MOST_STEPS:
        return steps
    half = _MOST_STEPS // 2
    return [*steps[:half], Fact(f"{len(steps) - _MOST_STEPS:,} more steps", ""), *steps[-half:]]


def _messages(row: Json) -> list[Json]:
    return [each for each in _listed(row.get("conversation")) if isinstance(each, dict)]


def _start(messages: list[Json]) -> int:
    """A prompt may hold earlier replies. Sampled ones have `token_ids`; failing those, the last user turn decides."""
    replies = [at for at, message in enumerate(messages) if message.get("role") == "assistant"]
    if not replies:
        return len(messages)
    asked = max((at for at in range(replies[-1]) if messages[at].get("role") == "user"), default=-1)
    sampled = [at for at in replies if "token_ids" in messages[at]]
    return sampled[0] if sampled else next(at for at in replies if at > asked)


def _steps(message: Json, most: int) -> Iterator[Fact]:
    role, content, failure = text(message.get("role"), 40), message.get("content"), message.get("failure")
    if content or role != "assistant":
        name = f"result of {text(message['name'], 80)}" if role == "tool" and "name" in message else role
        label = f"{name}, failed: {text(failure, 40)}" if failure else name
        yield Fact(label, text(content, most), tone="bad" if failure else "")
    for call in map(_function, _listed(message.get("tool_calls"))):
        yield Fact(f"call {text(call.get('name'), 80)}", text(call.get("arguments", {}), most))


def _function(entry: object) -> Json:
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    return function if isinstance(function, dict) else {"name": "?", "arguments": entry}


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else []
