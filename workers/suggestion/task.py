"""Reads a data file as the pipeline will, and guesses the task in it."""

import re
from collections.abc import Iterable, Sequence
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
from workers.data.sources import SourceReader
from workers.stage.errors import StageError
from workers.suggestion.columns import ANSWER_NAMES, PROMPT_NAMES, guess_columns, holds_options

MOST_ROWS = 50_000
"""How many are read. More would change no setting."""
_FINAL_ANSWER = r"####\s*(.+)$"
_NUMBER = re.compile(r"[-+]?[$]?\d[\d,]*(\.\d+)?")
_SHORT_ANSWER_WORDS, _SHORT_ANSWER_CHARACTERS = 5, 60
_MOST = 0.9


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
    path: Path
    kind: Kind
    columns: Columns
    """Empty where the format is a known one."""
    problems: list[Problem]
    held_out: dict[str, Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def reward(self) -> str | None:
        return _REWARDS.get(self.kind)


def guess_task(path: Path) -> Task:
    columns, notes = _columns_of(path)
    reader, problems = _read(path, columns)
    if _most(bool(re.search(_FINAL_ANSWER, problem.answer or "")) for problem in problems):
        columns = columns.model_copy(update={"answer_pattern": _FINAL_ANSWER})
        notes.append("The answer is what follows #### in the solution.")
        reader, problems = _read(path, columns)
    if not any(problem.demonstration for problem in problems):
        raise StageError(f"{path} has prompts, but no replies or answers to learn from. Add a column of them.")
    kind, count = _kind_of(problems), f"{len(problems):,}{' or more' * (len(problems) == MOST_ROWS)}"
    labels = f", {len({problem.answer for problem in problems}):,} different ones" * (kind is Kind.LABELS)
    found = [f"The {count} rows are {kind.value}{labels}.", *notes]
    if not columns.specs():
        found += [f"{line[0].upper()}{line[1:]}." for line in reader.findings.describe()]
    elif unused := reader.findings.unused_columns():
        found.append(f"The model does not see the columns {', '.join(unused)}.")
    found += [f"Rows left out as {reason}: {rows:,}." for reason, rows in reader.dropped.counts.items()]
    if "split" in map(plain_name, problems[0].info):
        found.append("The column split decides nothing. For splits of your own, save each as a file.")
    held_out = _held_out_beside(
        path, columns, {problem.answer for problem in problems} if kind is Kind.LABELS else None
    )
    found += [f"{file} beside it is taken for the {split} split." for split, file in held_out.items()]
    return Task(path, kind, columns, problems, held_out, found)


def _columns_of(path: Path) -> tuple[Columns, list[str]]:
    wanted = header_names(Columns()) | {*PROMPT_NAMES, *ANSWER_NAMES}
    records = islice(read_files(Source(path=str(path)), wanted, False, lambda _: None), MOST_ROWS)
    rows = [record.row for record in records if isinstance(record.row, dict)]
    try:
        reader, problems = _read(path, Columns())
    except StageError:
        if not (guessed := guess_columns(rows)):
            raise
    else:
        answers = {problem.answer for problem in problems if problem.answer}
        lacks_options = any(holds_options(column, answers) for column in reader.findings.unused_columns())
        is_whole = _most(bool(p.demonstration or p.rejected) for p in problems) and not lacks_options
        if is_whole or not (guessed := guess_columns(rows)):
            return _labels_among_replies(path, rows, problems)
    columns, rivals = guessed
    notes = [f"Guessed: the model reads {columns.prompt!r}, and writes {columns.answer!r}."]
    return columns, notes + [f"The answer could also be {', '.join(rivals)}: set task.answer."] * bool(rivals)


def _labels_among_replies(path: Path, rows: Sequence[Row], problems: list[Problem]) -> tuple[Columns, list[str]]:
    """Chats whose only replies are labels have no answers for a reward, until their place is named."""
    labelled = [replace(problem, answer=reply_of(problem)) for problem in problems]
    if any(p.answer or len(p.demonstration) > 1 for p in problems) or _kind_of(labelled) is not Kind.LABELS:
        return Columns(), []
    expected = [(problem.messages, problem.answer) for problem in labelled]
    for answer in (f"{name}{inside}" for name in rows[0] for inside in ("", ".-1.content", ".-1.value")):
        with suppress(StageError):
            if [(p.messages, p.answer) for p in _read(path, Columns(answer=answer))[1]] == expected:
                return Columns(answer=answer), [f"Guessed: the replies are labels, so the answer is {answer!r}."]
    return Columns(), []


def _read(path: Path, columns: Columns, rows: int = MOST_ROWS) -> tuple[SourceReader, list[Problem]]:
    reader = SourceReader(Source(path=str(path), rows=rows), "train", columns, seed=0, skip_bad_rows=False)
    if not (problems := [problem for _, problem in reader]):
        raise StageError(f"{path} has no usable rows.")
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
    if _most(bool(_NUMBER.fullmatch(answer)) for answer in answers) and not (is_bare and repeats):
        return Kind.NUMBERS
    if not is_bare:
        return Kind.REPLIES
    return Kind.LABELS if repeats else Kind.SHORT_ANSWERS


def reply_of(problem: Problem) -> str:
    return "".join(turn["content"] for turn in problem.demonstration if turn["role"] == "assistant")


def _most(facts: Iterable[bool]) -> bool:
    listed = list(facts)
    return sum(listed) >= _MOST * len(listed)


def _held_out_beside(path: Path, columns: Columns, labels: set[str | None] | None) -> dict[str, Path]:
    """Files that are named as this one is, but for the word `train`, and that have its columns and answers.

    A test set whose labels are withheld has one such as -1 in their place.
    """
    found: dict[str, Path] = {}
    for split, words in (("validation", ("validation", "valid", "val", "dev")), ("test", ("test",))):
        for word in words if "train" in re.split(r"[^a-z]", plain_name(path.name)) else ():
            other = path.with_name(re.sub("(?i)train", word, path.name))
            with suppress(StageError):
                problems = _read(other, columns, 100)[1] if other.is_file() else ()
                if any(problem.demonstration and (labels is None or problem.answer in labels) for problem in problems):
                    found.setdefault(split, other)
    return found
