"""Reads a data file as the pipeline will, and guesses the task in it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import islice
from pathlib import Path

from workers.data.files import read_files
from workers.data.formats import header_names
from workers.data.problem import Problem
from workers.data.records import Row, plain_name
from workers.data.settings import Columns, Source
from workers.data.sources import NOT_SELECTED, SourceReader
from workers.envs.reading.numbers import use_decimal_commas
from workers.stage.errors import StageError
from workers.suggestion.columns import ANSWER_NAMES, PROMPT_NAMES, guess_columns, holds_options
from workers.suggestion.splits import SplitColumn, held_out_candidates, split_column

MOST_ROWS = 50_000
"""How many are read. More would change no setting."""
_FINAL_ANSWER = r"####\s*(.+)$"
_NUMBER = re.compile(r"[-+]?[$]?\d[\d,]*(\.\d+)?")
_SHORT_ANSWER_WORDS, _SHORT_ANSWER_CHARACTERS = 5, 60
_MOST = 0.9
_MOST_NAMED = 10


class Kind(Enum):
    """Each value completes the words 'The rows are'."""

    LABELS = "texts with labels"
    NUMBERS = "questions with a number for an answer"
    SHORT_ANSWERS = "questions with short answers"
    REPLIES = "prompts or chats with free replies"
    PREFERENCES = "prompts with good and bad replies"
    TEXT = "plain text, with no answers"


_REWARDS = {Kind.LABELS: "exact", Kind.SHORT_ANSWERS: "exact", Kind.NUMBERS: "numeric"}


@dataclass(frozen=True)
class Task:
    train: Source
    kind: Kind
    columns: Columns
    """Empty where the format is a known one."""
    problems: list[Problem]
    held_out: dict[str, Source] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def reward(self) -> str | None:
        return _REWARDS.get(self.kind)


def guess_task(path: Path) -> Task:
    rest = _rows_of(path)
    rows = list(islice(rest, MOST_ROWS))
    train = Source(path=str(path))
    if column := split_column(rows, rest):
        train = column.source(path, "train")
        rows = [{name: cell for name, cell in row.items() if plain_name(name) != column.name} for row in rows]
    columns, notes = _columns_of(train, rows)
    reader, problems = _read(train, columns)
    if _most(bool(re.search(_FINAL_ANSWER, problem.answer or "")) for problem in problems):
        columns = columns.model_copy(update={"answer_pattern": _FINAL_ANSWER})
        notes.append("The answer is what follows #### in the solution.")
        reader, problems = _read(train, columns)
    if not any(problem.demonstration for problem in problems):
        raise StageError(f"{path} has prompts, but no replies or answers to learn from. Add a column of them.")
    kind, count = _kind_of(problems), f"{len(problems):,}{' or more' * (len(problems) == MOST_ROWS)}"
    labels = f", {len({problem.answer for problem in problems}):,} different ones" * (kind is Kind.LABELS)
    found = [f"The {count} rows are {kind.value}{labels}.", *notes]
    if not columns.specs():
        found += [f"{line[0].upper()}{line[1:]}." for line in reader.findings.describe()]
    elif unused := reader.findings.unused_columns():
        found.append(f"The model does not see the columns {', '.join(unused)}.")
    found += [f"Rows left out as {why}: {n:,}." for why, n in reader.dropped.counts.items() if why != NOT_SELECTED]
    if not column and "split" in map(plain_name, problems[0].info):
        found.append("The column split decides nothing, as it does not mark some rows train and others test.")
    known = {problem.answer for problem in problems} if kind is Kind.LABELS else None
    held_out = _held_out(path, column, columns, known)
    found += _split_notes(column, {"train": train, **held_out})
    return Task(train, kind, columns, problems, held_out, found)


def _rows_of(path: Path) -> Iterator[Row]:
    wanted = header_names(Columns()) | {*PROMPT_NAMES, *ANSWER_NAMES}
    records = read_files(Source(path=str(path)), wanted, False, lambda _: None)
    return (record.row for record in records if isinstance(record.row, dict))


def _columns_of(source: Source, rows: Sequence[Row]) -> tuple[Columns, list[str]]:
    try:
        reader, problems = _read(source, Columns())
    except StageError:
        if not (guessed := guess_columns(rows)):
            raise
    else:
        answers = {problem.answer for problem in problems if problem.answer}
        lacks_options = any(holds_options(column, answers) for column in reader.findings.unused_columns())
        is_whole = _most(bool(p.demonstration or p.rejected) for p in problems) and not lacks_options
        if is_whole or not (guessed := guess_columns(rows)):
            return _labels_among_replies(source, rows, problems)
    columns, rivals = guessed
    notes = [f"Guessed: the model reads {columns.prompt!r}, and writes {columns.answer!r}."]
    return columns, notes + [f"The answer could also be {', '.join(rivals)}: set task.answer."] * bool(rivals)


def _labels_among_replies(source: Source, rows: Sequence[Row], problems: list[Problem]) -> tuple[Columns, list[str]]:
    """Chats whose only replies are labels have no answers for a reward, until their place is named."""
    labelled = [replace(problem, answer=reply_of(problem)) for problem in problems]
    if any(p.answer or len(p.demonstration) > 1 for p in problems) or _kind_of(labelled) is not Kind.LABELS:
        return Columns(), []
    expected = [(problem.messages, problem.answer) for problem in labelled]
    for answer in (f"{name}{inside}" for name in rows[0] for inside in ("", ".-1.content", ".-1.value")):
        with suppress(StageError):
            if [(p.messages, p.answer) for p in _read(source, Columns(answer=answer))[1]] == expected:
                return Columns(answer=answer), [f"Guessed: the replies are labels, so the answer is {answer!r}."]
    return Columns(), []


def _read(source: Source, columns: Columns, rows: int = MOST_ROWS) -> tuple[SourceReader, list[Problem]]:
    reader = SourceReader(source.model_copy(update={"rows": rows}), "train", columns, seed=0, skip_bad_rows=False)
    if not (problems := [problem for _, problem in reader]):
        raise StageError(f"{source.path} has no usable rows.")
    return reader, problems


def _kind_of(problems: Sequence[Problem]) -> Kind:
    if any(problem.rejected for problem in problems):
        return Kind.PREFERENCES
    if _most(not problem.messages for problem in problems):
        return Kind.TEXT
    answers = [problem.answer or "" for problem in problems]
    if not _most(0 < len(a.split()) <= _SHORT_ANSWER_WORDS and len(a) <= _SHORT_ANSWER_CHARACTERS for a in answers):
        return Kind.REPLIES
    is_bare = _most(problem.answer == reply_of(problem) for problem in problems)
    repeats = len(set(answers)) <= len(answers) / 2
    # Small whole numbers, bare and repeated, are classes; the exact reward suits them either way.
    are_numbers = _most(bool(_NUMBER.fullmatch(answer)) for answer in answers) and not use_decimal_commas(answers)
    if are_numbers and not (is_bare and repeats):
        return Kind.NUMBERS
    if not is_bare:
        return Kind.REPLIES
    return Kind.LABELS if repeats else Kind.SHORT_ANSWERS


def reply_of(problem: Problem) -> str:
    return "".join(turn["content"] for turn in problem.demonstration if turn["role"] == "assistant")


def _most(facts: Iterable[bool]) -> bool:
    listed = list(facts)
    return sum(listed) >= _MOST * len(listed)


def _held_out(
    path: Path, column: SplitColumn | None, columns: Columns, labels: set[str | None] | None
) -> dict[str, Source]:
    """The candidates that have the training rows' columns and answers.

    A test set whose labels are withheld has one such as -1 in their place.
    """
    found: dict[str, Source] = {}
    for split, source in held_out_candidates(path, column):
        with suppress(StageError):
            problems = _read(source, columns, 100)[1]
            if any(problem.demonstration and (labels is None or problem.answer in labels) for problem in problems):
                found.setdefault(split, source)
    return found


def _split_notes(column: SplitColumn | None, sources: dict[str, Source]) -> Iterator[str]:
    if column:
        uses = {value: split for split, source in sources.items() if source.where for value in column.values(split)}
        shown = (f"{value!r}, {rows:,} rows: {uses.get(value, 'left out')}" for value, rows in column.counts.items())
        yield f"The column {column.name} gives the splits. {'; '.join(islice(shown, _MOST_NAMED))}."
    for split, source in sources.items():
        if split != "train" and not source.where:
            yield f"{source.path} beside it is taken for the {split} split."
