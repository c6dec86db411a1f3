"""Chats in the `messages` and ShareGPT layouts become one and the same list of messages."""

import json
from typing import Any

from workers.data.problem import Message
from workers.data.records import Unusable

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
# Chat templates read these beside the role and the content.
TEMPLATE_FIELDS = ("tool_calls", "tool_call_id", "name", "reasoning_content")


def read_chat(value: Any, whole: bool = True) -> list[Message]:
    """`whole` is false for the turns that continue a prompt."""
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)  # a table holds a chat as JSON in one cell
        except (ValueError, RecursionError) as error:
            raise Unusable("bad_chat", f"the chat is text, but not a JSON list of messages ({error})") from None
    if not value:
        raise Unusable("empty_prompt")
    if not isinstance(value, list):
        raise Unusable("bad_chat", f"the chat is a {type(value).__name__}, not a list of messages")
    turns = [_message(turn, number) for number, turn in enumerate(value, 1)]
    turns = [turn for turn in turns if turn["role"] != "system" or turn["content"]]
    for turn in turns:
        if not turn["content"] and turn["role"] != "tool" and "tool_calls" not in turn:
            raise Unusable("empty_prompt" if turn["role"] == "user" else "empty_answer")
    if whole and not any(turn["role"] == "user" for turn in turns):
        raise Unusable("empty_prompt")
    return turns


def _message(turn: Any, number: int) -> Message:
    fields = {str(name).casefold(): value for name, value in turn.items()} if isinstance(turn, dict) else {}
    speaker = fields.get("role") or fields.get("from")
    if speaker is None or not fields.keys() & {"content", "value", "tool_calls"}:
        raise Unusable("bad_chat", f"message {number} has neither role and content nor from and value")
    role = ROLES.get(str(speaker).strip().casefold())
    if role is None:
        raise Unusable("bad_chat", f"message {number} has the unknown role {speaker!r}. Known: {', '.join(ROLES)}")
    if role == "assistant" and fields.get("weight") == 0:
        raise Unusable("bad_chat", f"message {number} has weight 0, but every reply of a chat is trained on")
    content = fields.get("value") if fields.get("content") is None else fields["content"]
    extras = {name: fields[name] for name in TEMPLATE_FIELDS if fields.get(name)}
    return {"role": role, "content": _content(content, number), **extras}


def _content(content: Any, number: int) -> str:
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise Unusable("bad_chat", f"message {number} has a part that is not text, such as an image")
        content = "".join(map(str, texts))
    if isinstance(content, dict | bool):
        content = json.dumps(content, ensure_ascii=False)
    return "" if content is None else str(content).replace("\r\n", "\n").strip()
