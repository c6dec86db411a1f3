"""Chats that write their structure into the text: transcripts, and the tool markup of Hermes and Glaive."""

import re
from typing import Any

from workers.data.cells import Cells, parsed
from workers.data.problem import Message, Tool
from workers.data.tools import read_calls, read_tools

SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?|(?:\A\s*|\n)(USER|ASSISTANT|FUNCTION RESPONSE): ?")
LISTED_TOOLS = re.compile(
    r"<tools>\s*([\[{].*?)</tools>|(?<= with access to the following functions\.) Use them if required -\s*(\{.*\})",
    re.DOTALL,
)
CALL = re.compile(r"<tool_call>((?:\s|\\n)*[\[{].*?)(?:</tool_call>|\Z)|<functioncall>\s*(\{.*\})", re.DOTALL)
RESULT = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)
# Glaive puts the JSON of the arguments in single quotes, and escapes nothing.
QUOTED_ARGUMENTS = re.compile(r"""(?<="arguments": )'(\{.*\})'(?=\s*\}\Z)""", re.DOTALL)
ABOUT_MARKUP = re.compile(r"</?tool(s|_call|_response)>|pydantic model json schema|^# Tools$|^Here are the available")


def transcript(cell: Any) -> list[Message] | None:
    """The turns of 'Human: ... Assistant: ...', as Anthropic's pairs and Glaive's chats are written."""
    if not isinstance(cell, str) or not SPEAKER.match(cell):
        return None
    parts = SPEAKER.split(cell.replace("\r\n", "\n"))
    return [
        {"role": one or other, "content": text.strip().removesuffix("<|endoftext|>")}
        for one, other, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True)
    ]


def lift_tools(turns: list[Message], cells: Cells) -> tuple[list[Message], list[Tool]]:
    """Takes the tools out of the system message, with what it says of their markup. A template writes its own."""
    system = turns[0]["content"] if turns[0]["role"] == "system" else ""
    if not (listed := LISTED_TOOLS.search(system)):
        return turns, []
    tools = read_tools(listed[1] or listed[2], cells)
    rest = CALL.sub("\n", LISTED_TOOLS.sub("\n", system))
    sentences = re.split(r"(?<=[.!?] )|(?<=\n)", rest)
    rest = "".join(text for text in sentences if not ABOUT_MARKUP.search(text))
    rest = re.sub(r"\n\s*\n", "\n\n", rest).strip().removeprefix("SYSTEM: ")
    cells.notes.add("list tools in the system message. The model's template writes them and their format in its place")
    return [turns[0] | {"content": rest}] * bool(rest) + turns[1:], tools


def lift_calls(turns: list[Message], cells: Cells) -> list[Message]:
    """Types the calls and results that are written as tags, which a template would not know, or would wrap twice."""
    lifted = []
    for number, turn in enumerate(turns, 1):
        text = turn["content"]
        if turn["role"] == "assistant":
            thought, end, said = text.rpartition("</think>")
            if found := CALL.findall(said):
                written = [
                    tagged.strip().removeprefix("\\n").removesuffix("\\n") or QUOTED_ARGUMENTS.sub(r"\1", glaive)
                    for tagged, glaive in found
                ]
                calls = [call for one in written for call in read_calls(one, f"message {number}", cells)]
                text = (thought + end + CALL.sub("", said)).strip()
                turn = turn | {"content": text, "tool_calls": turn.get("tool_calls", calls)}
                cells.notes.add("write tool calls as tags. They are trained as the model's template writes calls")
            lifted.append(turn | {"content": text.removesuffix("<|endoftext|>").strip()})
        elif turn["role"] != "system" and text.startswith("<tool_response>") and not RESULT.sub("", text).strip():
            lifted += [turn | {"role": "tool", **_result(result.strip())} for result in RESULT.findall(text)]
        else:
            lifted.append(turn)
    return lifted


def _result(text: str) -> Message:
    fields = parsed(text)
    is_named = isinstance(fields, dict) and fields.keys() == {"name", "content"}
    return {"content": text, "name": str(fields["name"])} if is_named else {"content": text}
