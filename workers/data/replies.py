"""A row's answer, which a reward compares with, and its demonstration, which SFT imitates."""

import re
from typing import Any

from workers.data.cells import Cells, parsed, required, text_of
from workers.data.markup import lift_calls
from workers.data.messages import chat_in, is_trained, read_chat
from workers.data.problem import Message
from workers.data.records import UnusableRow, plain_name
from workers.data.settings import Columns

REPLY_COLUMNS = ("completion", "output", "response", "solution", "answer")


def answer_and_reply(cells: Cells, columns: Columns, prompt: list[Message]) -> tuple[str | None, list[Message]]:
    """There is no reply where the prompt's column ends with its own."""
    answer, reply = _whole_answer(cells, columns), []
    has_reply = prompt[-1]["role"] == "assistant"
    if spec := columns.demonstration or (None if has_reply else columns.answer):
        cells.taken["demonstration"] = spec
        reply = reply_in(cells.value(spec, "task.demonstration"), cells, prompt)
    elif not has_reply and (column := cells.find(*REPLY_COLUMNS)) is not None:
        cells.taken["demonstration"], shown = column, cells.take(column)
        if chat_in(shown) or (isinstance(shown, list) and shown and isinstance(shown[0], dict)):
            reply = _typed(read_chat(chat_in(shown) or shown, cells, whole=False), cells, prompt)
        else:
            reply = reply_in(required(shown, "empty_answer"), cells, prompt)
            if isinstance(shown, list | dict):
                cells.notes.add(f"have a {type(shown).__name__} in {column}, which is imitated as JSON text")
            if reasoning := text_of(cells.take(cells.find("reasoning_content"))):
                reply = [turn | {"reasoning_content": reasoning} for turn in reply]
            if answer is None and "instruction" not in cells.names:
                answer, cells.taken["answer"] = text_of(shown), column
    return _cut(answer, columns), reply


def read_answer(cells: Cells, columns: Columns) -> str | None:
    return _cut(_whole_answer(cells, columns), columns)


def reply_in(value: Any, cells: Cells, prompt: list[Message]) -> list[Message]:
    """A reply that is given as text or as messages. A whole chat gives what follows its last question."""
    if (chat := chat_in(value)) is None:
        return _typed([{"role": "assistant", "content": text}], cells, prompt) if (text := text_of(value)) else []
    turns = _typed(read_chat(chat, cells, whole=False), cells, prompt)
    return turns if turns[:1] and turns[0]["role"] == "assistant" else turns[after_last_question(turns) :]


def after_last_question(turns: list[Message]) -> int:
    return max((at + 1 for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)


def if_trained(shown: list[Message], answer: str | None, cells: Cells) -> list[Message]:
    if any(map(is_trained, shown)) or not any("loss" in turn for turn in shown):
        return shown
    if answer is None:
        raise UnusableRow("no_trained_reply")
    cells.notes.add("mark every reply as not for training, and so have no demonstration")
    return []


def refuse_replies_in_a_list(cells: Cells) -> None:
    """A prompt alone is a problem for RL, as is one with test cases. One whose examples go unread is a mistake."""
    for column in cells.unused():
        items = parsed(cells.row[column])
        first = items[0] if isinstance(items, list) and items and isinstance(items[0], dict) else {}
        reply = next((name for name in first if plain_name(name) in (*REPLY_COLUMNS, "target")), None)
        if reply is not None and "test" not in column.casefold():
            prompt = cells.taken["prompt"].partition(" and ")[0]
            given = f"'{{{prompt}}} {{{column}.0.input}}'" if "input" in first else prompt
            raise UnusableRow(
                "missing_column",
                f"the row has no reply, but the list {column} may hold it. Say so: "
                f'"task.prompt={given}" task.answer={column}.0.{reply}, or for no reply, task.prompt={prompt}',
            )


def _whole_answer(cells: Cells, columns: Columns) -> str | None:
    if (spec := columns.answer or _answer_column(cells)) is None:
        return None
    cells.taken["answer"], value = spec, cells.value(spec, "task.answer")
    if chat := chat_in(value):
        return next((turn["content"] for turn in reversed(read_chat(chat, cells, whole=False))), "") or None
    if isinstance(value, list | dict) and value and spec.endswith("ground_truth"):
        cells.notes.add(
            f"have a {type(value).__name__} in {spec}, which built-in rules and the default check take for one answer "
            "in JSON. If it lists right answers, set task.check"
        )
    return required(value, "empty_answer") if columns.answer else text_of(value) or None


def _answer_column(cells: Cells) -> str | None:
    """`answer`, or verl's ground truth."""
    column, outer = cells.find("answer"), cells.find("reward_model")
    if text_of(cells.peek(column)):
        return column
    if isinstance(fields := parsed(cells.peek(outer)), dict) and "ground_truth" in fields:
        return f"{outer}.ground_truth"
    return cells.find("reward_model.ground_truth", *["ground_truth"] * ("data_source" in cells.names)) or column


def _cut(answer: str | None, columns: Columns) -> str | None:
    if answer is None or columns.answer_pattern is None:
        return answer
    if (match := re.search(columns.answer_pattern, answer)) is None:
        raise UnusableRow("no_answer_match", f"task.answer_pattern does not match the answer ending {answer[-60:]!r}")
    return required(match[1] if match.re.groups else match[0], "empty_answer")


def _typed(reply: list[Message], cells: Cells, prompt: list[Message]) -> list[Message]:
    return lift_calls(reply, cells) if any("tools" in turn for turn in prompt) else reply
