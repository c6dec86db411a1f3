"""A row's prompt: the user's text or a whole chat, with its system message and tools."""

import re
from typing import Any, NamedTuple

from workers.data.cells import Cells, columns_in, is_empty, parsed, required, text_of
from workers.data.markup import transcript
from workers.data.messages import TOOL_KEYS, chat_in, gather_tools, read_chat
from workers.data.problem import Message, Tool
from workers.data.records import Row, UnusableRow, plain_name
from workers.data.settings import Columns
from workers.data.tools import holds_tools, read_tools

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", "instruction", "question", "problem", "input")
SYSTEM_COLUMNS = ("system", "system_prompt")
# A question cannot be answered without these, and no layout says how to join them to it.
MATERIAL_COLUMNS = ("context", "passage", "input", "choices", "options", "body", "story", "article", "paragraph")
OPTION_COLUMN = re.compile(r"(?:(?:option|choice)_?[a-j\d]|(?:op|answer_)?[a-j])")
MEDIA = ("image", "video", "audio")


class Prompt(NamedTuple):
    turns: list[Message]
    is_chat: bool
    """Whether the turns are a whole chat, with replies to imitate."""


def read_prompt(cells: Cells, columns: Columns) -> Prompt:
    if (spec := columns.prompt) is not None:
        column, value, cells.taken["prompt"] = cells.named_by(spec), cells.value(spec, "task.prompt"), spec
    elif (column := prompt_column(cells)) is not None:
        value = _guessed(cells, column)
    else:
        raise UnusableRow(
            "missing_column",
            f"no known format has the columns {', '.join(cells.row) or '(none)'}. Name them: task.prompt=COLUMN "
            f"task.answer=COLUMN. For plain text, give the source 'text_column: {cells.find('text') or 'COLUMN'}'",
        )
    is_chat, request = column is not None and column == cells.find(*CHAT_COLUMNS), None
    if column is not None and isinstance(fields := parsed(value), dict) and chat_in(fields.get("messages")):
        value, request = fields["messages"], fields  # OpenAI's preference files
    elif spec is None and column == cells.find("chat"):
        value, is_chat = transcript(value), True
    elif column is not None or not isinstance(value, str):
        value = chat_in(value) or value
    if is_chat or isinstance(value, list):
        turns = read_chat(value, cells)
        cells.info.pop(column or "", None)
    else:
        turns = [{"role": "user", "content": required(value, "empty_prompt")}]
    return Prompt(opened(turns, cells, columns, request), is_chat)


def prompt_column(cells: Cells) -> str | None:
    chat = cells.find("chat")
    return cells.find(*CHAT_COLUMNS, *PROMPT_COLUMNS) or (chat if transcript(cells.peek(chat)) else None)


def opened(turns: list[Message], cells: Cells, columns: Columns, request: Row | None = None) -> list[Message]:
    """The turns with what other columns add to them. `request` is the object that held them, if any."""
    for kind in MEDIA:
        column = cells.find(kind, f"{kind}s")
        if not is_empty(cells.peek(column)) and any(f"<{kind}>" in turn["content"] for turn in turns):
            raise UnusableRow("bad_chat", f"<{kind}> stands for what the column {column} holds, but only text is read")
    # Among columns that the user names, one called `system` may mean anything.
    opening = _preamble(cells) if columns.prompt is None and turns[0]["role"] != "system" else []
    return gather_tools([*opening, *turns], _tools(cells, columns, request or {}), cells)


def _guessed(cells: Cells, column: str) -> Any:
    name, cells.taken["prompt"] = plain_name(column), column
    if name in ("question", "problem") and (beside := [n for n in MATERIAL_COLUMNS if cells.peek(cells.find(n))]):
        raise UnusableRow(
            "missing_column",
            f"the column {cells.find(beside[0])} may belong in the prompt. Say what does: "
            f"\"task.prompt='{{{beside[0]}}} {{{name}}}'\", or task.prompt={name}",
        )
    if name == "question":
        _refuse_unseen_options(cells, column)
    if name != "instruction":
        return cells.take(column)
    if (context := cells.find("input", "context")) is not None:
        cells.taken["prompt"] += f" and {context}"
    return "\n\n".join(filter(None, (text_of(cells.take(column)), text_of(cells.take(context)))))


def _refuse_unseen_options(cells: Cells, column: str) -> None:
    options = [name for name in cells.row if OPTION_COLUMN.fullmatch(plain_name(name))]
    # `a` and `b` may be a sum's operands, and a question may list its options itself.
    if len(options) > 2 and sum(text_of(cells.row[name]) not in text_of(cells.row[column]) for name in options) > 1:
        listed = " ".join(f"{letter}) {{{name}}}" for letter, name in zip("ABCDEFGHIJ", options, strict=False))
        raise UnusableRow(
            "missing_column",
            f"the columns {', '.join(options)} may be the question's options. Say what the prompt is: "
            f"\"task.prompt='{{{column}}} {listed}'\", or task.prompt={column}",
        )


def _preamble(cells: Cells) -> list[Message]:
    """The `system` column, and the earlier exchanges in an Alpaca row's `history`."""
    given = cells.take(cells.find(*SYSTEM_COLUMNS))
    if isinstance(given, list | dict) and (turns := chat_in(given) or _as_parts(given)):
        given = "\n\n".join(turn["content"] for turn in read_chat(turns, cells, whole=False))
    system = text_of(given)
    system = system.removeprefix("SYSTEM: ") if cells.taken.get("prompt") == "chat" else system  # Glaive's
    opening = [{"role": "system", "content": system}] if system else []
    if not (pairs := "instruction" in cells.names and parsed(cells.take(cells.find("history")))):
        return opening
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UnusableRow("bad_chat", "history is not a list of [instruction, reply] pairs")
    return opening + [
        {"role": r, "content": text_of(t)} for pair in pairs for r, t in zip(("user", "assistant"), pair, strict=True)
    ]


def _as_parts(given: Any) -> list[Row]:
    """Anthropic's system prompt is a list of typed parts."""
    is_typed = isinstance(given, list) and all(isinstance(part, dict) and "type" in part for part in given)
    return [{"role": "system", "content": [part]} for part in given] if is_typed else []


def _tools(cells: Cells, columns: Columns, request: Row) -> list[Tool]:
    if name := next((name for name in TOOL_KEYS if holds_tools(request.get(name))), None):
        cells.taken["tools"] = f"{cells.taken['prompt']}.{name}"
        return read_tools(request[name], cells)
    for name in TOOL_KEYS:
        # A template that shows the column has put the tools where the user wants them.
        if holds_tools(cells.peek(cells.find(name))) and name not in columns_in(*columns.specs()):
            cells.taken["tools"] = cells.names[name]
            return read_tools(cells.take(cells.names[name]), cells)
    return []
