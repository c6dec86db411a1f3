"""Tools as plain text in ordinary turns, for a model whose chat template has no form of its own for them."""

import json
from collections.abc import Sequence

from workers.chat.template import ChatTemplate, tools_of, typed_call
from workers.data.problem import Message
from workers.stage.files import JsonObject

NOTE = "the chat template has no form for tools, so they are written in the plain form (docs/reference/tools.md)"
_HOW = 'To use a tool, write <call>NAME {"ARGUMENT": VALUE}</call> and wait for its result. Tools:'


class PlainToolsTemplate(ChatTemplate):
    """The syntax of its calls is learned as any template's is."""

    def _in_dialect(self, messages: Sequence[Message]) -> list[Message]:
        return super()._in_dialect(in_plain_form(messages))


def in_plain_form(messages: Sequence[Message]) -> list[Message]:
    chat: list[Message] = []
    for before, message in zip((None, *messages), messages, strict=False):
        plain = {key: value for key, value in message.items() if key not in ("tools", "tool_calls")}
        if message["role"] == "tool":
            plain = {"role": "user", "content": f"<result>{message['content']}</result>"}
        elif calls := message.get("tool_calls"):
            plain["content"] = "\n".join(filter(None, (message["content"], *map(_written, calls))))
        # Many templates insist that the roles alternate.
        if plain["role"] == "user" and before and before["role"] == "tool":
            chat[-1]["content"] += f"\n{plain['content']}"
        else:
            chat.append(plain)
    if tools := tools_of(messages):
        system = [chat.pop(0)["content"]] if chat[0]["role"] == "system" else []
        chat.insert(0, {"role": "system", "content": "\n\n".join((*system, _listed(tools)))})
    return chat


def _listed(tools: Sequence[JsonObject]) -> str:
    shown = ({key: value for key, value in tool["function"].items() if key != "return"} for tool in tools)
    return "\n".join((_HOW, *(json.dumps(function, ensure_ascii=False) for function in shown)))


def _written(call: JsonObject) -> str:
    function = typed_call(call)["function"]
    return f"<call>{function['name']} {json.dumps(function['arguments'], ensure_ascii=False)}</call>"
