"""One episode's chat, between the requests of OpenAI's API and the stage's messages."""

# mypy: disable-error-code="import-not-found"

import json
from typing import Any

from verifiers.v1.dialects.chat import parse_message

Json = dict[str, Any]


class Unplayable(Exception):
    """The episode cannot be trained as one sequence of text."""


class Chat:
    def __init__(self) -> None:
        self._history: list[object] = []
        self._tools: list[Json] = []
        self._made_up_ids: set[str] = set()

    def news(self, request: Json) -> Json:
        """The messages that a request adds to the last one and its reply."""
        messages, tools, known = request["messages"], request.get("tools") or [], len(self._history)
        history, new = [_essence(message) for message in messages], messages[known:]
        if known and (history[:known] != self._history or not new or any(m["role"] == "assistant" for m in new)):
            raise Unplayable("it rewrote the chat's history, so the policy's replies are not one sequence to train on")
        if known and tools != self._tools:
            raise Unplayable("it changed its tools in the middle of an episode, and they are shown only at the start")
        self._history, self._tools = history, tools
        converted = [as_message(message) for message in new]
        for message in converted:
            if message.get("tool_call_id") in self._made_up_ids:
                del message["tool_call_id"]
        return {"messages": converted, "tools": tools}

    def completion(self, reply: Json, tokens: int) -> Json:
        message = {"role": "assistant", "content": reply["content"]}
        if reply.get("reasoning_content"):
            message["reasoning_content"] = reply["reasoning_content"]
        if calls := [self._call(call) for call in reply.get("tool_calls", ())]:
            message["tool_calls"] = calls
        self._history.append(_essence(message))
        reason = "length" if reply.get("is_truncated") else "tool_calls" if calls else "stop"
        return {
            **{"id": f"reply-{len(self._history)}", "object": "chat.completion", "created": 0, "model": "policy"},
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {"prompt_tokens": 0, "completion_tokens": tokens, "total_tokens": tokens},
        }

    def _call(self, call: Json) -> Json:
        """The API needs an id, and most models write none."""
        if not (name := call.get("id")):
            self._made_up_ids.add(name := f"call_{len(self._made_up_ids)}")
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        return {"id": name, "type": "function", "function": function}


def as_message(wire: Json) -> Json:
    message = {"role": "system" if wire["role"] == "developer" else wire["role"], "content": _text(wire.get("content"))}
    message |= {key: wire[key] for key in ("name", "tool_call_id", "reasoning_content") if wire.get(key)}
    if wire.get("tool_calls"):
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"] or "{}")}}
            for call in wire["tool_calls"]
        ]
    return message


def _text(content: str | list[Json] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if any(part.get("type") != "text" for part in content):
        raise Unplayable("it sent an image or a file, and the policy reads only text")
    return "\n".join(part["text"] for part in content)


def _essence(wire: Json) -> object:
    """What a harness must keep of a message. Many drop its reasoning, or strip it."""
    calls = getattr(parse_message(wire), "tool_calls", None) or ()
    return wire["role"], _text(wire.get("content")).strip(), [(call.id, call.name, call.arguments) for call in calls]
