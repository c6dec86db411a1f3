"""Makes actions of the policy's replies, in the form that the server's schema suggests."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from workers.chat.offering import MALFORMED
from workers.data.problem import Message
from workers.envs.answers import visible
from workers.envs.user_code import load_reference
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

_PLAIN_TYPES = {"string", "integer", "number", "boolean"}
_STEP = "act"


class InvalidAction(Exception):
    """Its text is for the model."""


class ActionForm(ABC):
    label: str
    """Says in the log how replies become actions."""
    instruction = ""
    """What the model is told of the form, after the first observation."""

    def tools(self, step: Callable[[JsonObject], JsonObject]) -> list[JsonObject]:
        """What the model may call. `step` takes an action in the episode's session."""
        return []

    @abstractmethod
    def actions(self, reply: Message, observation: JsonObject) -> list[JsonObject]:
        """One, or one for each call. With none, the reply is the policy's last word."""


def action_form(choice: str, schema: JsonObject) -> ActionForm:
    """`choice` is `task.environment.action`, and `schema` that of the server's action."""
    if ":" in choice:
        return _Hook(choice)
    fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    if not fields or fields.keys() == {"type", "tool_name", "arguments"}:
        if choice not in ("auto", "tool"):
            raise StageError(f"the server's actions are calls of MCP tools. Unset task.environment.action={choice}")
        return _McpCalls()
    required = schema.get("required", [])
    bare = {"type": "object", "properties": fields, "required": required}
    bare |= {"$defs": schema["$defs"]} if "$defs" in schema else {}
    if choice == "tool":
        return _OneTool(bare, schema.get("description") or "Take an action.")
    if choice == "text":
        if len(needed := required or list(fields)) != 1:
            raise StageError(
                f"task.environment.action=text fills one field, and the server's action needs {', '.join(needed)}. "
                "Set it to json, tool or a function of yours"
            )
        return _Text(needed[0])
    if choice == "auto" and len(fields) == 1 and _is_plain(next(iter(fields.values())), schema):
        return _Text(next(iter(fields)))
    return _Json(bare)


def _is_plain(field: JsonObject, schema: JsonObject) -> bool:
    """Whether pydantic reads it from text, which it does not for a choice among numbers."""
    if "anyOf" in field:
        return any(_is_plain(member, schema) for member in field["anyOf"])
    field = schema.get("$defs", {}).get(field.get("$ref", "").rpartition("/")[2], field)
    return field.get("type") in (("string",) if "enum" in field else _PLAIN_TYPES)


class _Text(ActionForm):
    def __init__(self, field: str) -> None:
        self._field, self.label = field, f"the reply is the action's field {field}"

    def actions(self, reply: Message, observation: JsonObject) -> list[JsonObject]:
        return [{self._field: visible(reply["content"])}]


class _Json(ActionForm):
    label = "the reply holds the action as JSON"

    def __init__(self, schema: JsonObject) -> None:
        self.instruction = f"Reply with one JSON object of this schema: {json.dumps(schema, ensure_ascii=False)}"

    def actions(self, reply: Message, observation: JsonObject) -> list[JsonObject]:
        text = visible(reply["content"])
        for brace in re.finditer(r"\{", text):
            with suppress(ValueError, RecursionError):
                action = json.JSONDecoder().raw_decode(text, brace.start())[0]
                json.dumps(action, ensure_ascii=False, allow_nan=False).encode()  # The server could not echo these.
                return [action]
        raise InvalidAction("The reply holds no JSON object.")


class _OneTool(ActionForm):
    label = f"the action is a call of the tool {_STEP}"

    def __init__(self, schema: JsonObject, description: str) -> None:
        self._tool = _tool(_STEP, description, schema)

    def tools(self, step: Callable[[JsonObject], JsonObject]) -> list[JsonObject]:
        return [self._tool]

    def actions(self, reply: Message, observation: JsonObject) -> list[JsonObject]:
        if not (calls := _calls(reply)) or any(call["name"] != _STEP for call in calls):
            raise InvalidAction(f"Call the tool {_STEP}.")
        return [call["arguments"] for call in calls]


class _McpCalls(ActionForm):
    label = "the model calls the server's MCP tools, and a reply with no call ends the episode"

    def tools(self, step: Callable[[JsonObject], JsonObject]) -> list[JsonObject]:
        listed = step({"type": "list_tools"})["observation"]
        if not listed.get("tools"):
            why = listed.get("metadata", {}).get("error") or "the list is empty"
            raise StageError(f"the server's action has no fields, and it lists no MCP tools: {why}")
        return [_tool(tool["name"], tool["description"], tool["input_schema"]) for tool in listed["tools"]]

    def actions(self, reply: Message, observation: JsonObject) -> list[JsonObject]:
        return [{"type": "call_tool", "tool_name": c["name"], "arguments": c["arguments"]} for c in _calls(reply)]


class _Hook(ActionForm):
    def __init__(self, reference: str) -> None:
        self._reference, self._hook = reference, load_reference(reference)
        self.label = f"{reference} makes the action"

    def actions(self, reply: Message, observation: JsonObject) -> list[JsonObject]:
        try:
            action = self._hook(visible(reply["content"]), observation)
        except ValueError as error:
            raise InvalidAction(str(error)) from None
        if not isinstance(action, dict):
            raise StageError(f"{self._reference} must return a dict or raise ValueError, and returned {action!r}")
        return [action]


def _calls(reply: Message) -> list[JsonObject]:
    if MALFORMED in reply:
        raise InvalidAction(reply[MALFORMED])
    return [call["function"] for call in reply.get("tool_calls", ())]


def _tool(name: str, description: str, parameters: JsonObject) -> JsonObject:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
