"""The messages of a chat, from OpenAI's, ShareGPT's or Anthropic's spelling to `MessageParts`."""

import json
import re
from typing import Any

from workers.data.cells import Cells, is_empty, parsed, text_of, truth_of
from workers.data.markup import CALL, LISTED_TOOLS, lift_calls, lift_tools
from workers.data.problem import Message, Tool
from workers.data.records import Row, UnusableRow, plain_name
from workers.data.tools import holds_tools, read_calls, read_tools

CALLERS = ("function_call", "tool_call")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", *CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
BODY_KEYS = {"content", "value", "tool_calls", "function_call"}
TOOL_KEYS = ("tools", "functions")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
LOSS_KEYS = ("loss", "train", "training", "weight", "loss_weight", "loss_mask", "step_loss_mask", "masked")
SPAN_KEYS = ("train_detail", "training_detail", "train_details")


def chat_in(cell: Any) -> list[Any] | None:
    """The messages that a cell holds: a list or a single one, perhaps as text. None for any other cell."""
    value = parsed(cell)
    turns = value if isinstance(value, list) else [value]
    first = turns[0] if turns and isinstance(turns[0], dict) else {}
    fields = {str(name).casefold(): field for name, field in first.items()}
    has_speaker = plain_name(str(fields.get("role") or fields.get("from"))) in ROLES
    return turns if has_speaker and fields.keys() & BODY_KEYS else None


def read_chat(value: Any, cells: Cells, whole: bool = True) -> list[Message]:
    """`whole` is false for turns that continue a prompt."""
    value = parsed(value)
    if isinstance(value, str) and value.strip():
        try:
            json.loads(value)
        except (ValueError, RecursionError) as error:
            raise UnusableRow("bad_chat", f"the chat is text, but not a JSON list of messages ({error})") from None
    if not value:
        raise UnusableRow("empty_prompt")
    if not isinstance(value, list):
        raise UnusableRow("bad_chat", f"the chat is a {type(value).__name__}, not a list of messages")
    turns: list[Message] = []
    for number, turn in enumerate(value, 1):
        _add(turns, parsed(turn), f"message {number}", cells)
    turns = [turn for turn in turns if turn["role"] != "system" or turn["content"] or "tools" in turn]
    for turn in turns:
        if not turn["content"] and turn["role"] in ("user", "assistant") and "tool_calls" not in turn:
            raise UnusableRow("empty_prompt" if turn["role"] == "user" else "empty_answer")
    if whole and not any(turn["role"] == "user" for turn in turns):
        raise UnusableRow("empty_prompt")
    return turns


def gather_tools(turns: list[Message], given: list[Tool], cells: Cells) -> list[Message]:
    """A whole chat with its tools on the first user message, wherever the row had them, and its calls typed."""
    if cells.keeps_markup and any(
        LISTED_TOOLS.search(turn["content"]) or CALL.search(turn["content"]) for turn in turns
    ):
        return turns
    turns, listed = lift_tools(turns, cells)
    tools = [*given, *(tool for turn in turns for tool in turn.get("tools", ())), *listed]
    if not tools and all(turn["role"] != "tool" for turn in turns):
        return turns
    turns = [{name: part for name, part in turn.items() if name != "tools"} for turn in lift_calls(turns, cells)]
    turns = [turn for turn in turns if turn["role"] != "system" or turn["content"]]
    if (asking := next((turn for turn in turns if turn["role"] == "user"), None)) is None:
        raise UnusableRow("empty_prompt")
    named = {tool["function"]["name"] for tool in given}
    if tools:
        asking["tools"] = given + [tool for tool in tools if tool["function"]["name"] not in named]
    return turns


def is_trained(turn: Message) -> bool:
    return bool(turn["role"] == "assistant" and turn.get("loss", True))


def _add(turns: list[Message], turn: Any, where: str, cells: Cells) -> None:
    given = {str(name).casefold(): value for name, value in turn.items()} if isinstance(turn, dict) else {}
    speaker = given.get("role") or given.get("from")
    if speaker is None or not given.keys() & BODY_KEYS:
        raise UnusableRow("bad_chat", f"{where} has neither role and content nor from and value")
    if (role := ROLES.get(plain_name(str(speaker)))) is None:
        raise UnusableRow("bad_chat", f"{where} has the unknown role {speaker!r}. Known: {', '.join(ROLES)}")
    # Each key is taken out as it is read. What stays is unknown.
    fields = {name: value for name, value in given.items() if name not in ("role", "from") and not is_empty(value)}
    key = "value" if given.get("content") is None else "content"
    fields.pop(key, None)
    parts = _parts(given.get(key), role, where)
    message: Message = {"role": role, "content": text_of("".join(parts["text"]))}

    is_call = plain_name(str(speaker)) in CALLERS
    if is_call and message["content"] and "<tool_call>" not in message["content"]:
        thought, end, call = message["content"].rpartition("</think>")
        message["content"] = thought + end
        parts["calls"].append(re.sub(r"\A\s*(```(json)?|<functioncall>)|```\Z", "", call))
    elif is_call:
        [message] = lift_calls([message], cells)
    if role == "assistant":
        if fields.get("channel") in ("analysis", "commentary", "final") and fields.pop("channel") == "analysis":
            parts["reasoning"].append(message["content"])
            message["content"] = ""
        parts["calls"] += [fields.pop(name) for name in ("tool_calls", "function_call") if name in fields]
        parts["reasoning"] += [fields.pop(name) for name in REASONING_KEYS if isinstance(fields.get(name), str)]
    if calls := [call for written in parts["calls"] for call in read_calls(written, where, cells)]:
        message["tool_calls"] = calls
    message |= {name: str(fields.pop(name)) for name in ("tool_call_id", "name") if name in fields}
    if (reasoning := "\n\n".join(dict.fromkeys(parts["reasoning"]))).strip():
        message["reasoning_content"] = reasoning
    if not _carries_loss(fields, role, where, cells):
        message["loss"] = False
    for name in TOOL_KEYS:
        if holds_tools(fields.get(name)):
            message["tools"] = read_tools(fields.pop(name), cells)
    cells.notes.update(f"have the key {name!r} in a message, which is left out" for name in fields)

    turns += parts["results"]
    last = turns[-1] if turns else {}
    is_same_speaker = role == last.get("role") == "assistant" and last.get("loss") == message.get("loss")
    # Some files give reasoning and each call a turn of their own, but a model makes them in one reply.
    if is_same_speaker and (
        is_call or ("reasoning_content" in last and not last["content"] and "tool_calls" not in last)
    ):
        for name in ("content", "reasoning_content"):
            if message.get(name):
                last[name] = "\n\n".join(filter(None, (last.get(name), message[name])))
        if "tool_calls" in message:
            last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
    elif message["content"] or not parts["results"]:
        turns.append(message)


def _parts(content: Any, role: str, where: str) -> dict[str, list[Any]]:
    """A message's content, sorted into text, reasoning, calls and results."""
    parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "calls": [], "results": []}
    if isinstance(content, dict) and content.get("type") == "text" and content.keys() <= {"type", "text", "value"}:
        content = [content]
    if not isinstance(content, list) or (role == "tool" and not _are_parts(content)):
        parts["text"].append(content if isinstance(content, str) else text_of(content))
        return parts
    for part in content:
        fields = part if isinstance(part, dict) else {"text": part}
        kind = fields.get("type") or "text"
        keys = ("text", "value", "content", "thinking", "reasoning")
        body = next((fields[key] for key in keys if fields.get(key) is not None), None)
        if role == "assistant" and kind in (*CALLERS, "tool_use"):
            parts["calls"].append(body or fields.get(kind) or fields)
        elif role != "assistant" and kind == "tool_result":
            result = {"role": "tool", "content": text_of("".join(_parts(body, "tool", where)["text"]))}
            answered = fields.get("tool_use_id") or fields.get("tool_call_id")
            parts["results"].append(result | ({"tool_call_id": str(answered)} if answered else {}))
        elif role == "assistant" and kind in (*REASONING_KEYS, "reasoning_text") and isinstance(body, str):
            parts["reasoning"].append(body)
        elif isinstance(body, str) and (kind in ("text", "input_text", "output_text") or fields.get("text")):
            parts["text"].append(body)
        else:
            raise UnusableRow("bad_chat", f"{where} has a part that is not text, such as an image: {str(part)[:60]}")
    return parts


def _are_parts(content: list[Any]) -> bool:
    """A tool may also return a list of its own."""
    kinds = ("text", "input_text", "output_text", "tool_result", "image", "image_url", "audio", "video")
    typed = [isinstance(part, dict) and (part.get("type") in kinds or part.keys() == {"text"}) for part in content]
    return any(typed) or (len(content) == 1 and isinstance(content[0], str))


def _carries_loss(fields: Row, role: str, where: str, cells: Cells) -> bool:
    marks = {name: fields.pop(name) for name in LOSS_KEYS if name in fields}
    # torchtune's `masked` says the opposite of the others.
    wishes = {truth_of(value) != (name == "masked") for name, value in marks.items()}
    if role != "assistant":
        if True in wishes:
            cells.notes.add(f"ask for loss on a {role} message, but only replies carry loss")
        return True
    for name, value in marks.items():
        if truth_of(value) is None:
            raise UnusableRow("bad_chat", f"{where} has {name} {value!r}. A reply is trained on (1) or is not (0)")
    if len(wishes) > 1:
        raise UnusableRow("bad_chat", f"{where} has {' and '.join(marks)}, which disagree")
    if spans := fields.keys() & SPAN_KEYS:
        raise UnusableRow("bad_chat", f"{where} has {min(spans)}, but a reply is trained on whole or not at all")
    return False not in wishes
