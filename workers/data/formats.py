"""A row in any of the usual layouts becomes a `Problem`."""

import json
import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from workers.data.problem import Message, Problem
from workers.data.records import Row, UnusableRow, plain_name
from workers.data.settings import Columns
from workers.stage.errors import near_match

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", "instruction", "question", "problem", "input")
REPLY_COLUMNS = ("completion", "output", "response", "solution", "answer")
SYSTEM_COLUMNS = ("system", "system_prompt")
# A question cannot be answered without these, and no layout says how to join them to it.
MATERIAL_COLUMNS = ("context", "passage", "input", "choices", "options")
# Only `{name}` is a field, so a template may show JSON without doubling its braces. `{{name}}` is left as `{name}`.
FIELD = re.compile(r"\{\{([^{}]+)\}\}|\{([^{}]+)\}")
NAME = re.compile(r"\w[\w .-]*")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
# Chat templates read these beside the role and the content.
TEMPLATE_FIELDS = ("tool_calls", "tool_call_id", "name", "reasoning_content")


def to_problem(row: Row, columns: Columns) -> Problem:
    """The problem has no id yet: the corpus derives one from its content."""
    row = json_safe(row)
    names = _plain_names(tuple(row))
    chat_column = next((names[name] for name in CHAT_COLUMNS if name in names), None)
    prompt_column: str | None
    if columns.prompt is None and chat_column is not None:
        prompt, prompt_column = row[chat_column], chat_column
    else:
        prompt, prompt_column = _prompt(row, names, columns.prompt)
        prompt = _chat_in(prompt) if prompt_column else prompt

    is_chat = prompt_column is not None and prompt_column == chat_column
    if is_chat or isinstance(prompt, list):
        turns = read_chat(prompt)
        if not is_chat and turns[-1]["role"] == "assistant" and row.get(names.get("completion", "")):
            raise UnusableRow("bad_chat", "the prompt ends with a reply, so the completion answers nothing")
        row = {name: value for name, value in row.items() if name != prompt_column}
    else:
        turns = [{"role": "user", "content": _required(prompt, "empty_prompt")}]
    # Among columns that the user names, one called `system` may mean anything.
    if columns.prompt is None and turns[0]["role"] != "system":
        turns = [*_preamble(row, names), *turns]

    answer, reply = _answer_and_reply(row, names, columns, has_reply=turns[-1]["role"] == "assistant")
    messages, demonstration = _split_turns(turns, reply, only_last=answer is not None or not is_chat)
    return Problem("", messages, answer, demonstration, row)


def header_names(columns: Columns) -> set[str]:
    """Names by which a table's header can be told from a title above it."""
    given = [spec for spec in (columns.prompt, columns.answer, columns.demonstration) if spec is not None]
    names = {plain_name(name) for spec in given for name in (spec, *(field for _, field in FIELD.findall(spec)))}
    names |= {name.partition(".")[0] for name in names}
    return names - {""} if columns.prompt else names | {*CHAT_COLUMNS, *PROMPT_COLUMNS, *REPLY_COLUMNS}


def _prompt(row: Row, names: dict[str, str], spec: str | None) -> tuple[Any, str | None]:
    if spec is not None:
        return _value(row, names, spec, "task.prompt"), names.get(plain_name(spec))
    found = next((name for name in PROMPT_COLUMNS if name in names), None)
    if found is None:
        raise UnusableRow(
            "missing_column",
            f"no known format has the columns {', '.join(row) or '(none)'}. "
            "Name them: task.prompt=COLUMN task.answer=COLUMN",
        )
    prompt = row[names[found]]
    if found in ("question", "problem") and (beside := [n for n in MATERIAL_COLUMNS if row.get(names.get(n, ""))]):
        raise UnusableRow(
            "missing_column",
            f"the column {beside[0]} may belong in the prompt. Say what does: "
            f"\"task.prompt='{{{beside[0]}}} {{{found}}}'\", or task.prompt={found}",
        )
    if found == "instruction":
        context = next((row[names[name]] for name in ("input", "context") if name in names), None)
        prompt = "\n\n".join(filter(None, (_text(prompt), _text(context))))
    return prompt, names[found]


def _preamble(row: Row, names: dict[str, str]) -> list[Message]:
    """The `system` column, and the earlier exchanges in an Alpaca row's `history`."""
    system = next((_text(row[names[name]]) for name in SYSTEM_COLUMNS if name in names), "")
    opening = [{"role": "system", "content": system}] if system else []
    pairs = row[names["history"]] if "history" in names and "instruction" in names else None
    if not pairs or pairs == "[]":
        return opening
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UnusableRow("bad_chat", "history is not a list of [instruction, reply] pairs")
    return opening + [
        {"role": r, "content": _text(t)} for pair in pairs for r, t in zip(("user", "assistant"), pair, strict=True)
    ]


def _answer_and_reply(
    row: Row, names: dict[str, str], columns: Columns, has_reply: bool
) -> tuple[str | None, list[Message]]:
    shown = None
    answer: str | None
    if columns.answer is not None:
        answer = _required(_value(row, names, columns.answer, "task.answer"), "empty_answer")
    else:
        found = [name for name in REPLY_COLUMNS if name in names and names[name] in row]
        answer = _text(row[names["answer"]]) or None if "answer" in found else None
        if found and not has_reply and columns.demonstration is None:
            shown = _chat_in(row[names[found[0]]])
            if isinstance(shown, list) and shown and isinstance(shown[0], dict):
                return answer, read_chat(shown, whole=False)
            shown = _required(shown, "empty_answer")
            answer = answer or (None if "instruction" in names else shown)
    if columns.demonstration is not None:
        shown = _text(_value(row, names, columns.demonstration, "task.demonstration"))
    elif shown is None and not has_reply:
        shown = answer
    if answer is not None and columns.answer_pattern is not None:
        match = re.search(columns.answer_pattern, answer)
        if match is None:
            raise UnusableRow(
                "no_answer_match", f"task.answer_pattern does not match the answer ending {answer[-60:]!r}"
            )
        answer = _required(match[1] if match.re.groups else match[0], "empty_answer")
    return answer, [{"role": "assistant", "content": shown}] if shown else []


def _split_turns(turns: list[Message], reply: list[Message], only_last: bool) -> tuple[list[Message], list[Message]]:
    """The prompt and the demonstration. An answer belongs to the last question; a plain chat shows every reply."""
    if turns[-1]["role"] == "assistant":
        turns, reply = turns[:-1], reply or turns[-1:]
    if only_last:
        return turns, reply
    asked = next(index for index, turn in enumerate(turns) if turn["role"] == "user")
    start = next((i for i in range(asked, len(turns)) if turns[i]["role"] == "assistant"), len(turns))
    return turns[:start], turns[start:] + reply


def _value(row: Row, names: dict[str, str], spec: str, setting: str) -> Any:
    def column(name: str) -> Any:
        if name in row:
            return row[name]
        if names.get(plain_name(name)) not in row:
            outer, dot, inner = name.rpartition(".")
            if not dot or plain_name(name.partition(".")[0]) not in names:
                cause = f"{setting} names the column {name!r}, but the columns are {', '.join(row)}"
                raise UnusableRow("missing_column", cause + (near_match(name, row) or "."))
            return _member(column(outer), inner, f"{setting} names {name!r}, but {outer}")
        return row[names[plain_name(name)]]

    if "{" not in spec or plain_name(spec) in names:
        return column(spec)
    found = [match for match in FIELD.finditer(spec) if _is_field(match[1] or match[2], names)]
    if not found:
        raise UnusableRow("missing_column", f"{setting} is neither a column nor a template with a {{column}} in it")
    filled = {match[0]: f"{{{match[1]}}}" if match[1] else _text(column(match[2])) for match in found}
    fields = [filled[match[0]] for match in found if match[2]]
    if fields and not any(fields):
        return None
    return FIELD.sub(lambda match: filled.get(match[0], match[0]), spec)


def _member(cell: Any, name: str, complaint: str) -> Any:
    if cell is None or cell == "":
        return None
    if not isinstance(fields := _parsed(cell), dict):
        raise UnusableRow("missing_column", f"{complaint} is not an object")
    if name not in fields:
        raise UnusableRow("missing_column", f"{complaint} has the fields {', '.join(fields) or '(none)'}")
    return fields[name]


def _chat_in(cell: Any) -> Any:
    """The messages that a cell holds as JSON text. Any other cell, other JSON too, stays as it is."""
    turns = _parsed(cell)
    first = turns[0] if isinstance(turns, list) and turns and isinstance(turns[0], dict) else {}
    has_speaker = str(first.get("role") or first.get("from")).casefold() in ROLES
    return turns if has_speaker and first.keys() & {"content", "value", "tool_calls"} else cell


def _parsed(cell: Any) -> Any:
    """A table can hold a list or an object only as JSON text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def _is_field(text: str, names: dict[str, str]) -> bool:
    """`{choices[0]}` counts, so that it is refused as no column and not sent to the model as it stands."""
    return bool(NAME.fullmatch(text)) or plain_name(text) in names or plain_name(text.partition("[")[0]) in names


@lru_cache(maxsize=256)
def _plain_names(columns: tuple[str, ...]) -> dict[str, str]:
    return {plain_name(name): name for name in reversed(columns)}


def _required(value: Any, reason: str) -> str:
    if not (text := _text(value)):
        raise UnusableRow(reason)
    return text


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip()
    if isinstance(value, float):
        return str(value)
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def json_safe(value: Any) -> Any:
    """Parquet and the Hub also yield dates, decimals, bytes and NaN, which JSON cannot hold."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(name): json_safe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return None if isinstance(value, bytes) else str(value)


def read_chat(value: Any, whole: bool = True) -> list[Message]:
    """Messages, from the `messages` or the ShareGPT layout. `whole` is false for turns that continue a prompt."""
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)  # a table holds a chat as JSON in one cell
        except (ValueError, RecursionError) as error:
            raise UnusableRow("bad_chat", f"the chat is text, but not a JSON list of messages ({error})") from None
    if not value:
        raise UnusableRow("empty_prompt")
    if not isinstance(value, list):
        raise UnusableRow("bad_chat", f"the chat is a {type(value).__name__}, not a list of messages")
    turns = [_message(turn, number) for number, turn in enumerate(value, 1)]
    turns = [turn for turn in turns if turn["role"] != "system" or turn["content"]]
    for turn in turns:
        if not turn["content"] and turn["role"] != "tool" and "tool_calls" not in turn:
            raise UnusableRow("empty_prompt" if turn["role"] == "user" else "empty_answer")
    if whole and not any(turn["role"] == "user" for turn in turns):
        raise UnusableRow("empty_prompt")
    return turns


def _message(turn: Any, number: int) -> Message:
    fields = {str(name).casefold(): value for name, value in turn.items()} if isinstance(turn, dict) else {}
    speaker = fields.get("role") or fields.get("from")
    if speaker is None or not fields.keys() & {"content", "value", "tool_calls"}:
        raise UnusableRow("bad_chat", f"message {number} has neither role and content nor from and value")
    role = ROLES.get(str(speaker).strip().casefold())
    if role is None:
        raise UnusableRow("bad_chat", f"message {number} has the unknown role {speaker!r}. Known: {', '.join(ROLES)}")
    if role == "assistant" and fields.get("weight") == 0:
        raise UnusableRow("bad_chat", f"message {number} has weight 0, but every reply of a chat is trained on")
    content = fields.get("value") if fields.get("content") is None else fields["content"]
    extras = {name: fields[name] for name in TEMPLATE_FIELDS if fields.get(name)}
    return {"role": role, "content": _content(content, number), **extras}


def _content(content: Any, number: int) -> str:
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise UnusableRow("bad_chat", f"message {number} has a part that is not text, such as an image")
        content = "".join(map(str, texts))
    if isinstance(content, dict | bool):
        content = json.dumps(content, ensure_ascii=False)
    return "" if content is None else str(content).replace("\r\n", "\n").strip()
