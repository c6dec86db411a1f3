"""A row in any of the usual layouts becomes a `Problem`."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from workers.data.cells import Cells, columns_in, parsed, required, text_of
from workers.data.labels import read_verdict
from workers.data.messages import chat_in, is_trained
from workers.data.pairs import REJECTED_COLUMNS, read_pair
from workers.data.problem import Message, Problem
from workers.data.prompts import CHAT_COLUMNS, PROMPT_COLUMNS, read_prompt
from workers.data.records import Row, UnusableRow, plain_name
from workers.data.replies import (
    REPLY_COLUMNS,
    after_last_question,
    answer_and_reply,
    if_trained,
    refuse_replies_in_a_list,
    reply_in,
)
from workers.data.settings import Columns

# Any other column beside `text` may be its class.
DOCUMENT_COLUMNS = {"text", "id", "idx", "index", "unnamed:_0", "url", "title", "date", "timestamp", "meta", "metadata"}
CLASS_FIELDS = {"label", "labels", "class", "category", "target", *REPLY_COLUMNS}
# Chat templates and the loss read these beside the role and the content.
TEMPLATE_FIELDS = ("tool_calls", "tool_call_id", "name", "reasoning_content", "tools", "loss")


@dataclass(frozen=True)
class Hints:
    """What the source knows of its rows, and one row alone does not show."""

    text_column: str | None = None
    label_column: str | Literal[False] | None = None
    keeps_markup: bool = False
    verdicts: bool = False
    """Whether labels such as 0 and 1 judge the replies."""
    where_columns: frozenset[str] = frozenset()
    """The plain names of those by which the source selects its rows."""


def to_problem(row: Row, columns: Columns) -> Problem:
    return read_row(row, columns, Hints())[0]


def read_row(row: Row, columns: Columns, hints: Hints, padded: bool = False) -> tuple[Problem, Cells]:
    """The problem has no id yet: the corpus derives one from its content. The cells tell how they were read."""
    cells = Cells(json_safe(row), padded, hints.keeps_markup)
    problem = _plain_text(cells, columns, hints) or read_pair(cells, columns) or _exchange(cells, columns, hints)
    cells.used.update(filter(None, map(cells.find, hints.where_columns)))
    cells.notes.update(f"have more items in {path} than the paths read" for path in cells.lists_read_in_part())
    return problem, cells


def cell_text(row: Row, column: str) -> str:
    """As `where` compares it: in lower case, and empty if the row has no such column."""
    cells = Cells(row)
    return text_of(json_safe(cells.peek(cells.named_by(column)))).casefold()


def is_among(text: str, values: list[Any]) -> bool:
    """Whether a `cell_text` is one of the values. A number matches however it is written, as pandas' 1.0 does 1."""
    with suppress(ValueError):
        if float(text) in (value for value in values if not isinstance(value, bool)):
            return True
    return any(text == text_of(value).casefold() for value in values)


def header_names(columns: Columns, text_column: str | None = None) -> set[str]:
    """Names by which a table's header can be told from a title above it."""
    if text_column is not None:
        return columns_in(text_column)
    names = columns_in(*columns.specs())
    return names if columns.prompt else names | {*CHAT_COLUMNS, *PROMPT_COLUMNS, *REPLY_COLUMNS, "chosen", "text"}


def _plain_text(cells: Cells, columns: Columns, hints: Hints) -> Problem | None:
    spec = hints.text_column
    if spec is None and not columns.specs() and cells.names.keys() <= DOCUMENT_COLUMNS | hints.where_columns:
        meta = parsed(cells.peek(cells.find("meta", "metadata")))
        if not isinstance(meta, dict) or CLASS_FIELDS.isdisjoint(map(plain_name, map(str, meta))):
            spec = cells.find("text")
    if spec is None:
        return None
    if isinstance(text := cells.value(spec, "text_column"), list | dict):
        raise UnusableRow("missing_column", f"{spec} holds a {type(text).__name__}, not plain text")
    cells.taken["text"] = spec
    cells.info.pop(cells.named_by(spec) or "", None)
    return Problem("", [], None, [{"role": "assistant", "content": required(text, "empty_text")}], cells.info)


def _exchange(cells: Cells, columns: Columns, hints: Hints) -> Problem:
    """A chat, or a prompt with its reply, which a label may call good or bad."""
    turns, is_chat = read_prompt(cells, columns)
    has_reply = turns[-1]["role"] == "assistant"
    if has_reply and not is_chat and cells.peek(cells.find("completion")):
        raise UnusableRow("bad_chat", "the prompt ends with a reply, so the completion answers nothing")
    answer, reply = answer_and_reply(cells, columns, turns)
    cells.taken.setdefault("demonstration", cells.taken["prompt"])
    is_good, worse = None, []
    if replies := [turn for turn in (*(turns if is_chat or has_reply else ()), *reply) if turn["role"] == "assistant"]:
        is_good = read_verdict(cells, columns, replies[-1]["content"], hints.label_column, hints.verdicts)
        # ms-swift's pair is an ordinary row with one column more. Text in a lone `rejected` may mean anything.
        column = cells.find(*REJECTED_COLUMNS)
        if column and (plain_name(column) == "rejected_response" or chat_in(cells.row[column])):
            cells.taken["rejected"], worse = column, reply_in(cells.take(column), cells, turns)
    is_judged = is_good is not None or bool(worse)
    while is_judged and not reply and turns[-1]["role"] != "assistant":
        turns = turns[:-1]  # The judgement is of the last reply.
    messages, shown = _split_turns(turns, reply, only_last=is_judged or answer is not None or not is_chat)
    if is_good is False:
        cells.notes.add(f"have a reply that {cells.taken['label']} marks as bad, which is kept but not imitated")
        # A bad reply is no answer either.
        answer = None if cells.taken.get("answer") == cells.taken["demonstration"] else answer
        return Problem("", messages, answer, [], cells.info, shown)
    if not shown and answer is None and columns.prompt is None:
        refuse_replies_in_a_list(cells)
    return Problem("", messages, answer, if_trained(shown, answer, cells), cells.info, worse)


def _split_turns(turns: list[Message], reply: list[Message], only_last: bool) -> tuple[list[Message], list[Message]]:
    """The prompt and the demonstration. An answer belongs to the last question; a plain chat shows every reply."""
    if turns[-1]["role"] == "assistant":
        last = len(turns) - 1 if reply else after_last_question(turns)
        turns, reply = turns[:last], reply or turns[last:]
    if all(turn["role"] != "user" for turn in turns):
        raise UnusableRow("empty_prompt")
    if only_last:
        return turns, reply
    chat, asked = turns + reply, next(at for at, turn in enumerate(turns) if turn["role"] == "user")
    replies = [at for at in range(asked, len(chat)) if chat[at]["role"] == "assistant"]
    # Replies that are only context, such as worked examples, are the prompt's.
    trained = (at for at in replies if is_trained(chat[at]) and chat[at - 1]["role"] != "assistant")
    start = next(trained, min([*replies, len(turns)]))
    return chat[:start], chat[start:]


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
