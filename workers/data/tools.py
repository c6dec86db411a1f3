"""Tool definitions and tool calls, from any of their usual spellings to the one that templates read."""

import json
import re
from typing import Any, cast

from workers.data.cells import Cells, is_empty, parsed
from workers.data.problem import Tool, ToolCall
from workers.data.records import Row, UnusableRow


def holds_tools(cell: Any) -> bool:
    """False for a column that is only called `tools`, such as 'hammer, saw'."""
    value = parsed(cell)
    first = parsed(value[0]) if isinstance(value, list) and value else value
    if isinstance(first, dict):
        return bool(first.keys() & {"name", "function", "type", "parameters"})
    return isinstance(first, str) and bool(re.match(r"[\[\s]*\{", first))


def read_tools(cell: Any, cells: Cells) -> list[Tool]:
    return [_tool(tool, number, cells) for number, tool in enumerate(_objects(cell, "the list of tools"), 1)]


def read_calls(cell: Any, where: str, cells: Cells) -> list[ToolCall]:
    return [_call(call, where, cells) for call in _objects(cell, f"the tool call in {where}")]


def _objects(cell: Any, what: str) -> list[Row]:
    """An object, a list of them, or the text of either. Text may also hold one object after another."""
    value = parsed(cell)
    if isinstance(value, str):
        text, value = value.strip(), []
        while text:
            try:
                item, end = json.JSONDecoder(strict=False).raw_decode(text)
            except ValueError as error:
                raise UnusableRow("bad_chat", f"{what} is not valid JSON ({error}): {text[:60]!r}") from None
            value.append(item)
            text = text[end:].lstrip(", \t\r\n")
    items = [parsed(item) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise UnusableRow("bad_chat", f"{what} is not a JSON object or a list of them")
    return [{name: field for name, field in item.items() if field is not None} for item in items]


def _function(entry: Row, what: str) -> Row:
    function = parsed(entry.get("function", entry))
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise UnusableRow("bad_chat", f"{what} is not a function with a name: {json.dumps(entry)[:80]}")
    return {name: field for name, field in function.items() if field is not None}


def _tool(tool: Row, number: int, cells: Cells) -> Tool:
    given = _function(tool, f"tool {number}")
    function = {"parameters" if k in ("input_schema", "inputSchema") else k: v for k, v in given.items() if k != "type"}
    if "parameters" in function:
        schema = parsed(function["parameters"]) or {}
        if not isinstance(schema, dict):
            raise UnusableRow("bad_chat", f"the parameters of the tool {function['name']} are not a JSON object")
        function["parameters"] = _without_nulls(schema, keep=None if cells.padded else "default")
    # A template prints the keys in their order, and models know this one.
    function = {name: function[name] for name in ("name", "description", "parameters") if name in function} | function
    return cast(Tool, _storable({"type": "function", "function": function}, f"tool {number}"))


def _call(call: Row, where: str, cells: Cells) -> ToolCall:
    function = _function(call, f"a tool call in {where}")
    key = next((key for key in ("arguments", "parameters", "args", "input") if key in function), "arguments")
    given = function.get(key)
    arguments = {} if is_empty(given) else parsed(given)
    if isinstance(arguments, str) and arguments.startswith('"{'):  # quoted twice by an earlier export
        arguments = parsed(parsed(f"[{arguments}]")[0])
    if not isinstance(arguments, dict):
        cause = f"the arguments of {function['name']} in {where} are not a JSON object: {str(given)[:60]!r}"
        raise UnusableRow("bad_chat", cause)
    if cells.padded and isinstance(given, dict) and (arguments := _without_nulls(given)) != given:
        cells.notes.add("have null arguments in a call, which are left out: Parquet fills absent keys with null")
    for name in (call.keys() | function.keys()) - {"id", "call_id", "index", "type", "function", "name", key}:
        cells.notes.add(f"have the key {name!r} in a tool call, which is left out")
    typed: Row = {"id": str(found)} if (found := call.get("id", call.get("call_id"))) not in (None, "") else {}
    typed |= {"type": "function", "function": _ordered({"name": function["name"], "arguments": arguments}, function)}
    return cast(ToolCall, _storable(_ordered(typed, call) if "function" in call else typed, f"a tool call in {where}"))


def _ordered(fields: Row, like: Row) -> Row:
    """A row's id is a hash of its text, so a call that needed no change keeps the order of its keys."""
    return {name: fields[name] for name in like} if fields.keys() == like.keys() else fields


def _storable(value: Row, what: str) -> Row:
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise UnusableRow("bad_chat", f"{what} holds NaN, Infinity or half of a character") from None
    return value


def _without_nulls(value: Any, keep: str | None = None) -> Any:
    if isinstance(value, dict):
        return {k: _without_nulls(v, keep) for k, v in value.items() if v is not None or k == keep}
    return [_without_nulls(item, keep) for item in value] if isinstance(value, list) else value
