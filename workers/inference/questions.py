"""Makes the prompt of a row that has no answer, with the code that read training's rows."""

from workers.data.cells import FIELD, NAME, Cells
from workers.data.formats import json_safe
from workers.data.pairs import read_pair
from workers.data.problem import Problem
from workers.data.prompts import prompt_column, read_prompt
from workers.data.records import Row, UnusableRow, plain_name
from workers.data.replies import after_last_question
from workers.data.settings import Columns
from workers.inference.prompting import Prompting


def question_of(row: Row, prompting: Prompting, *, padded: bool = False) -> Problem:
    """By the first of training's prompts whose columns the row has. A chat is answered at its last question."""
    faults = []
    for spec in prompting.prompts:
        cells, columns = Cells(json_safe(row), padded, prompting.keeps_markup), Columns(prompt=spec)
        try:
            for name in fields_of(spec, prompting) if spec and "{" in spec else ():
                if name in prompting.fields and cells.named_by(name) is None:
                    raise UnusableRow("missing_column", f"the prompt names the column {name!r}, which the row lacks")
            pair = read_pair(cells, columns) if spec is None and prompt_column(cells) is None else None
            turns = pair.messages if pair else read_prompt(cells, columns).turns
        except UnusableRow as fault:
            if fault.reason != "missing_column":
                raise
            faults.append(fault)
            continue
        if turns and turns[-1]["role"] == "assistant":
            turns = turns[: after_last_question(turns)]
        if all(turn["role"] != "user" for turn in turns):
            raise UnusableRow("empty_prompt")
        return Problem("", prompting.opening(turns), info=cells.info)
    raise faults[0]


def fields_of(spec: str | None, prompting: Prompting) -> list[str]:
    """The columns that a prompt is made of."""
    if spec is None or "{" not in spec:
        return [spec or "prompt"]
    names = (name for _, name in FIELD.findall(spec) if NAME.fullmatch(name) or name in prompting.fields)
    return list({plain_name(name): name for name in names}.values())


def as_row(text: str, prompting: Prompting) -> Row | None:
    """Plain text in the place of the prompt's one column. None where the prompt takes several."""
    for spec in prompting.prompts:
        if len(fields := fields_of(spec, prompting)) == 1:
            return {fields[0]: text}
    return None
