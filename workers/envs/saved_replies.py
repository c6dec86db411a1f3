"""Reads a file of replies, each with the problem that it answers."""

import json
from typing import Any

from workers.data.cells import parsed
from workers.data.files import read_files
from workers.data.formats import json_safe, to_problem
from workers.data.problem import Message, Problem
from workers.data.records import DroppedRows, Row, UnusableRow, plain_name
from workers.data.settings import Columns, Source
from workers.envs.binding import ground_truth
from workers.stage.errors import StageError, near_match


def read_replies(source: Source) -> list[tuple[Problem, Message]]:
    """A problem's id is its place in the file."""
    rows, dropped = [], DroppedRows()
    for record in read_files(source, {"reply", "prompt", "answer"}, named=True, say=print):
        place, row = record.place, record.row
        try:
            if isinstance(row, UnusableRow):
                raise row
            rows.append(_read(place, json_safe(row)))
        except UnusableRow as fault:
            if fault.broken:
                raise StageError(f"{place}: {fault}") from None
            dropped.add(fault.reason, place)
    for reason, count in dropped.counts.items():
        print(f"Left out {count} row(s) as {reason}, first at {dropped.places[reason][0]}")
    if not rows:
        raise StageError(f"{source.path} has no rows. Each needs a `reply`, and a table needs a header")
    return rows


def _read(place: str, row: Row) -> tuple[Problem, Message]:
    cells = {plain_name(name): value for name, value in row.items()}
    if "reply" not in cells:
        cause = f"the row has no `reply`. Its columns are {', '.join(row)}{near_match('reply', row)}"
        raise UnusableRow("missing_column", cause)
    answer = _text(cells.get("answer")).strip() or _text(ground_truth(cells)).strip() or None
    # These belong to the reply, and would hide it from a reward if they stayed columns.
    info = {name: value for name, value in row.items() if plain_name(name) not in ("reply", "reasoning", "tool_calls")}
    return Problem(place, _prompt(cells.get("prompt")), answer, info=info), _reply(cells)


def _prompt(cell: Any) -> list[Message]:
    if not cell or not _text(cell).strip():
        return [{"role": "user", "content": ""}]
    return to_problem({"prompt": cell}, Columns(prompt="prompt")).messages


def _reply(cells: Row) -> Message:
    """The cell is text, or a message, perhaps at the end of a list."""
    cell = cells["reply"]
    last = cell[-1] if isinstance(cell, list) and cell else cell
    given = last if isinstance(last, dict) and last.get("role") == "assistant" else {"content": cell}
    content = given.get("content")
    if given is last and isinstance(content, list):
        content = "".join(_text(part.get("text") if isinstance(part, dict) else part) for part in content)
    reply: Message = {"role": "assistant", "content": _text(content)}
    if reasoning := given.get("reasoning_content") or given.get("reasoning") or cells.get("reasoning"):
        reply["reasoning_content"] = _text(reasoning)
    if calls := parsed(given.get("tool_calls") or cells.get("tool_calls")):
        reply["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return reply


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    arguments = parsed(function.get("arguments") or {}) if isinstance(function, dict) else None
    if not isinstance(function, dict) or "name" not in function or not isinstance(arguments, dict):
        raise UnusableRow("bad_chat", f"a tool call has a name and an object of arguments, unlike {call!r:.80}")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _text(value: Any) -> str:
    if isinstance(value, str | float):
        return str(value).replace("\r\n", "\n")
    return "" if value is None else json.dumps(value, ensure_ascii=False)
