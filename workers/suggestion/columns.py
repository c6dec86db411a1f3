"""Guesses which columns of a table are the prompt and the answer, where no known format says so."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from workers.data.cells import is_empty, text_of
from workers.data.records import Row, plain_name
from workers.data.settings import Columns
from workers.stage.errors import StageError

# In the order of their likelihood.
ANSWER_NAMES = (
    *("label_text", "label_name", "label", "labels", "category", "intent", "class", "sentiment", "topic", "tag"),
    *("answer", "target", "output", "response", "reply", "completion", "solution", "summary", "translation"),
)
PROMPT_NAMES = (
    *("text", "prompt", "question", "instruction", "input", "source", "sentence", "utterance", "query", "message"),
    *("review", "comment", "content", "body", "document", "article", "context", "passage", "choices", "options"),
)
_BOOKKEEPING = re.compile(r"(.*_)?(id|idx|index|uuid|url|date|time|timestamp|at|split|fold)|unnamed.*|")
_OPTION = re.compile(r"options|choices|(option|choice|ending)_?[a-j\d]")
_GIVES_AWAY = re.compile(r"(.*_)?(explanation|rationale|reason|reasoning|justification|cot|feedback)s?")
_PROSE_WORDS, _UNSPACED_CHARACTERS = 3, 8
_MOST_CLASSES = 1000


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[str]
    """Those that are not empty."""

    @property
    def length(self) -> float:
        return fmean(map(len, self.cells))

    @property
    def is_class(self) -> bool:
        """A few values, which repeat."""
        return 1 < len(set(self.cells)) <= min(_MOST_CLASSES, len(self.cells) / 2)

    @property
    def has_its_name_as_a_value(self) -> bool:
        return self.is_class and self.name in map(plain_name, self.cells)

    @property
    def is_prose(self) -> bool:
        # Chinese and Japanese put no spaces between words.
        is_unspaced = self.length >= _UNSPACED_CHARACTERS and not any(map(str.isascii, self.cells))
        return not self.is_class and (is_unspaced or fmean(len(cell.split()) for cell in self.cells) >= _PROSE_WORDS)


def guess_columns(rows: Sequence[Row]) -> tuple[Columns, list[str]] | None:
    """The prompt and the answer, and the other columns that could be the answer. None if no two columns will do."""
    found = (
        Column(name, [text_of(row[name]) for row in rows if not is_empty(row.get(name))])
        for name in dict.fromkeys(name for row in rows for name in row)
        if not _BOOKKEEPING.fullmatch(plain_name(name))
    )
    columns = [column for column in found if len(set(column.cells)) > 1]
    if len(columns) < 2:
        return None
    inputs = [column for column in columns if plain_name(column.name) in PROMPT_NAMES and not column.is_class]
    first = max(inputs or columns, key=lambda c: (not _OPTION.fullmatch(plain_name(c.name)), c.is_prose, c.length))
    if not inputs and all(column.is_prose and not _is_named_an_answer(column) for column in columns):
        first = columns[0]  # Such as two languages, of which the longer need not be the source.
    elif not inputs and _is_named_an_answer(first):
        first = max(columns, key=lambda column: (not _is_named_an_answer(column), column.length))
    last_first = [column for column in reversed(columns) if column is not first]  # Of equals, the last is the answer.
    answer, *others = sorted(last_first, key=_unlikeliness)
    if answer.has_its_name_as_a_value and len(plain_name(first.name).split("_")) >= _PROSE_WORDS:
        raise StageError(f"the first row seems to be data, as {answer.name!r} is also a value. Add a row of names.")
    shown = [column for column in columns if column is first or (column in others and _is_asked(column, answer))]
    prompt = "\n".join(f"{column.name}: {{{column.name}}}" for column in shown) if shown[1:] else first.name
    rivals = [c.name for c in others if c not in shown and (c.is_class or _is_named_an_answer(c))]
    return Columns(prompt=prompt, answer=answer.name), rivals


def _is_asked(column: Column, answer: Column) -> bool:
    """Options belong to the question, and so does a title or a hypothesis. Another reply, or its reason, does not."""
    name = plain_name(column.name)
    if "{" in name or "}" in name or _is_named_an_answer(column) or _GIVES_AWAY.fullmatch(name):
        return False
    return column.is_prose or holds_options(name, answer.cells)


def holds_options(column: str, answers: Iterable[str]) -> bool:
    """Whether a column holds a question's options: one named like `choices`, or `A` where A is also an answer."""
    name = plain_name(column)
    return bool(_OPTION.fullmatch(name)) or (len(name) == 1 and name in map(plain_name, answers))


def _is_named_an_answer(column: Column) -> bool:
    return plain_name(column.name) in ANSWER_NAMES


def _unlikeliness(column: Column) -> tuple[int, bool]:
    name = plain_name(column.name)
    return ANSWER_NAMES.index(name) if name in ANSWER_NAMES else len(ANSWER_NAMES), not column.is_class
