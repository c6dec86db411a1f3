"""Preference pairs: a chosen and a rejected reply, after a prompt of their own or with the prompt in both."""

import re
from itertools import takewhile
from typing import Any

from workers.data.cells import Cells, is_empty, is_long_text, text_of
from workers.data.markup import transcript
from workers.data.messages import BODY_KEYS, chat_in, read_chat
from workers.data.problem import Message, Problem
from workers.data.prompts import CHAT_COLUMNS, PROMPT_COLUMNS, opened, prompt_column, read_prompt
from workers.data.records import UnusableRow
from workers.data.replies import REPLY_COLUMNS, after_last_question, if_trained, read_answer, reply_in
from workers.data.settings import Columns

CHOSEN_COLUMNS = ("chosen", "preferred_output", "chosen_response", "response_chosen", "chosen_messages")
REJECTED_COLUMNS = ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "rejected_messages")

Pair = tuple[list[Message], list[Message], list[Message]]
"""The prompt, and the chosen and the rejected turns after it."""


def read_pair(cells: Cells, columns: Columns) -> Problem | None:
    """None for a row that is no pair."""
    chosen, rejected = cells.find(*CHOSEN_COLUMNS), cells.find(*REJECTED_COLUMNS)
    if chosen is None or not _is_pair(cells, columns, chosen, rejected):
        return None
    good, bad = _as_reply(cells.take(chosen)), _as_reply(cells.take(rejected))
    if is_empty(good):
        raise UnusableRow("empty_answer")
    if pair := _from_whole_chats(good, bad, cells, columns):
        cells.taken["prompt"] = f"the first turns of {chosen}"
    elif columns.prompt is None and prompt_column(cells) is None and not chat_in(good):
        pair = _from_whole_texts(text_of(good), text_of(bad), cells, columns)
        cells.taken["prompt"] = f"the words that {chosen} and {rejected} begin with"
    else:
        pair = _after_prompt(good, bad, cells, columns)
    prompt, shown, worse = pair
    if not shown:
        raise UnusableRow("empty_answer")
    if shown == worse:
        cells.notes.add("have the same reply as chosen and as rejected")
    cells.taken |= {"demonstration": chosen} | ({"rejected": rejected} if rejected else {})
    answer = read_answer(cells, columns)
    return Problem("", prompt, answer, if_trained(shown, answer, cells), cells.info, worse)


def _is_pair(cells: Cells, columns: Columns, chosen: str, rejected: str | None) -> bool:
    good = cells.row[chosen]
    if isinstance(good, bool) or (columns.demonstration and cells.named_by(columns.demonstration) != chosen):
        return False
    if columns.demonstration or cells.named_by(columns.answer) == chosen:
        return chat_in(good) is not None  # Text that the user names is read as any other column is.
    if rejected is not None and not is_empty(good):
        return True
    # Half a pair counts where the row has no other reply.
    has_chat = rejected is None and not chat_in(good) and cells.find(*CHAT_COLUMNS)
    return not (columns.answer or cells.find(*REPLY_COLUMNS) or has_chat)


def _as_reply(cell: Any) -> Any:
    """A message without its role, or a message's parts alone, is given one. No object is trained as JSON by chance."""
    if is_empty(cell) or not isinstance(cell, list | dict) or chat_in(cell):
        return cell
    if isinstance(cell, list) and all(isinstance(part, dict) and "type" in part for part in cell):
        return {"role": "assistant", "content": cell}
    if isinstance(cell, dict) and cell.keys() & BODY_KEYS and not cell.keys() & {"role", "from"}:
        return {"role": "assistant", **cell}
    raise UnusableRow(
        "bad_chat", f"a reply of the pair is neither text nor messages of known roles: {text_of(cell)[:60]}"
    )


def _after_prompt(good: Any, bad: Any, cells: Cells, columns: Columns) -> Pair:
    prompt = read_prompt(cells, columns).turns
    shown, worse = reply_in(good, cells, prompt), reply_in(bad, cells, prompt)
    if prompt[-1]["role"] == "assistant":
        start = after_last_question(prompt)
        if prompt[start:] not in (shown, worse):
            raise UnusableRow("bad_chat", "the prompt ends with a reply, so the chosen one answers nothing")
        prompt = prompt[:start]
    return prompt, shown, worse


def _from_whole_chats(good: Any, bad: Any, cells: Cells, columns: Columns) -> Pair | None:
    first, second = (chat_in(cell) or transcript(cell) for cell in (good, bad))
    turns = read_chat(first, cells, whole=False) if first else []
    if all(turn["role"] == "assistant" for turn in turns[:1]):
        return None
    # Beside whole chats, `prompt` often repeats a question, and `messages` the chosen chat.
    beside = {cells.find(*CHAT_COLUMNS), cells.find(*PROMPT_COLUMNS), cells.named_by(columns.prompt)}
    repeats = {name for name in beside if name and _repeats(cells.row[name], turns, cells)}
    if columns.prompt is not None and cells.named_by(columns.prompt) not in repeats:
        return None
    cells.used |= repeats
    turns = opened(turns, cells, columns)
    other = read_chat(second, cells, whole=False) if second else []
    if all(turn["role"] == "assistant" for turn in other[:1]):
        start = after_last_question(turns)
        return turns[:start], turns[start:], reply_in(bad, cells, turns)
    other = opened(other, cells, columns)
    replies = [at for at, turn in enumerate(turns[: len(other)]) if turn["role"] == other[at]["role"] == "assistant"]
    start = max((at for at in replies if turns[:at] == other[:at]), default=0)
    if all(turn["role"] != "user" for turn in turns[:start]) or (turns[start] == other[start] and turns != other):
        raise UnusableRow("bad_chat", "the chosen and the rejected chat do not reply to the same prompt")
    return turns[:start], turns[start:], other[start:]


def _repeats(cell: Any, turns: list[Message], cells: Cells) -> bool:
    if chat := chat_in(cell):
        return (given := read_chat(chat, cells, whole=False)) == turns[: len(given)]
    return any(text_of(cell) == turn["content"] for turn in turns)


def _from_whole_texts(good: str, bad: str, cells: Cells, columns: Columns) -> Pair:
    shared = sum(1 for _ in takewhile(lambda both: both[0] == both[1], zip(good, bad, strict=False)))
    asked = re.sub(r"(?<!\S)\S*\Z", "", good[:shared])
    # Two replies may begin alike by chance, beside a prompt that is in a column of an unknown name.
    others = [name for name in cells.unused() if is_long_text(cells.row[name]) or " " in text_of(cells.row[name])]
    if others or not asked:
        cause = f"the column {others[0]} may be its prompt" if others else "its replies do not begin with one"
        raise UnusableRow(
            "missing_column",
            f"the pair has no known prompt column, and {cause}. Name it: task.prompt={(others or ['COLUMN'])[0]}",
        )
    prompt = opened([{"role": "user", "content": asked.strip()}], cells, columns)
    return prompt, reply_in(good[len(asked) :], cells, prompt), reply_in(bad[len(asked) :], cells, prompt)
