"""Reads the sources of a task with an outside environment: its own problems, and the user's rows beside them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from pydantic import ValidationError

from workers.chat.offering import with_tools
from workers.chat.template import tools_of
from workers.data.cells import Cells
from workers.data.formats import Hints, json_safe
from workers.data.problem import Problem
from workers.data.prompts import prompt_column
from workers.data.records import Marks, Row, UnusableRow
from workers.data.settings import Columns, Source
from workers.data.sources import SourceReader
from workers.envs.openenv.problems import placeholder, reset_in, reset_of, seeded, with_reset
from workers.envs.verifiers.settings import VerifiersOptions


class OutsideReader(SourceReader):
    """A row that the environment cannot play is a demonstration, and serves SFT alone."""

    def __init__(
        self,
        source: Source,
        split: str,
        columns: Columns,
        seed: int,
        skip_bad_rows: bool,
        kind: Literal["openenv", "verifiers"],
    ) -> None:
        super().__init__(source, split, columns, seed, skip_bad_rows)
        self._kind = kind

    def marks(self, problem: Problem) -> Marks:
        if self._source.verifiers:
            return {}
        reset = reset_of(problem) if self._kind == "openenv" else None
        return {"sft_only": True} if reset is None else {"identity": repr(sorted(reset.items()))}

    def _read(self) -> Iterator[tuple[str, Problem]]:
        source, role = self._source, self._source.role_in(self._split)
        if source.seeds:
            count = min(source.seeds, source.rows or source.seeds)
            read = self._numbered(seeded(role, count, self._seed, source.reset or {}))
        elif source.verifiers:
            read = self._numbered(VerifiersOptions.model_validate(source.verifiers).problems()[: source.rows])
        else:
            read = super()._read()
        for place, problem in read:
            sft_only = "sft_only" in self.marks(problem)
            if sft_only and not (self._split == "train" and problem.demonstration):
                self._leave_out(place, UnusableRow("not_playable", self._why_unusable()))
            else:
                self.sft_only += sft_only
                # As an episode's tools are, so that both are written in one form.
                tools = tools_of(problem.messages) if problem.demonstration else None
                yield place, replace(problem, messages=with_tools(problem.messages, tools)) if tools else problem

    def _read_row(self, row: Row, hints: Hints, padded: bool) -> tuple[Problem, Cells]:
        cells = Cells(json_safe(row), padded)
        if self._kind != "openenv" or (reset := reset_in(cells)) is None:
            return super()._read_row(row, hints, padded)
        if self._columns.prompt is None and prompt_column(cells) is None:
            if self._columns.specs():
                raise UnusableRow("missing_column", "an answer or a demonstration needs a prompt. Set task.prompt")
            cells.taken["prompt"] = "the first observation"
            return with_reset(Problem("", placeholder(reset), info=cells.info), reset), cells
        problem, others = super()._read_row(row, hints, padded)
        others.used |= cells.used
        return with_reset(problem, reset), others

    def _why_unusable(self) -> str:
        cannot = "the row has no column seed or reset, so no episode can start from it"
        if self._kind == "verifiers":
            cannot = "a verifiers environment plays only its own tasks, from a source such as {verifiers: owner/name}"
        return f"{cannot}, and it is no demonstration in task.train either"


def within(task: VerifiersOptions, source: Source) -> Source:
    """A verifiers source, with what it leaves unsaid taken from `task.environment`, which is to play it."""
    try:
        own = VerifiersOptions.model_validate(source.verifiers)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(": ".join([source.label, *map(str, fault["loc"]), fault["msg"]])) from None
    if own.verifiers.rpartition("/")[2] != task.verifiers.rpartition("/")[2]:
        raise ValueError(
            f"task.environment plays only the tasks of {task.verifiers}. Name {own.verifiers} in rl.environments or "
            "rl.eval.environments"
        )
    options = task.model_dump(exclude={"tasks"}) | own.model_dump(exclude_unset=True) | {"args": task.args | own.args}
    return source.model_copy(update={"verifiers": options})
