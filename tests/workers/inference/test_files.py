"""What `predict` reads, it writes out again. No model is needed for that."""

import csv
import datetime
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from workers.data.settings import Source
from workers.inference.output import write_rows
from workers.inference.prompting import Prompting
from workers.inference.rows import read_rows
from workers.stage.errors import StageError


@pytest.fixture
def read(tmp_path):
    def run(name, content=None, prompt="text", **prompting):
        if content is not None:
            (tmp_path / name).write_text(content)
        return read_rows(Source(path=str(tmp_path / name)), Prompting(prompts=[prompt], **prompting), may_guess=True)

    return run


def questions(rows):
    return [row.problem.messages[-1]["content"] if row.problem else row.status for row in rows]


def written(rows, path, replies, original=None):
    write_rows(
        path, [row.cells | {"reply": text} for row, text in zip(rows, replies, strict=True)], ["reply"], original
    )
    return path


def table(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def test_a_table_keeps_every_row_cell_and_title_as_it_was_typed(read, tmp_path):
    rows = read("in.csv", ',My ID, Text ,n,n\n0,007,"a, ""b""\nc",1.50,1e3\n,,,,\n1,=1+1,d ,NA,\n\n')
    assert questions(rows) == ['a, "b"\nc', "empty", "d"]
    assert table(written(rows, tmp_path / "out.csv", ["x", None, "y"])) == [
        ["", "My ID", "Text ", "n", "n.1", "reply"],
        ["0", "007", 'a, "b"\nc', "1.50", "1e3", "x"],
        [""] * 6,
        ["1", "=1+1", "d ", "NA", "", "y"],
    ]


@pytest.mark.parametrize(
    ("content", "cells"),
    [("id,text\n 1,  a\n", [" 1", "  a"]), ("id, text\n1, a\n", ["1", "a"]), ('id,text\n1, "a,b"\n', ["1", "a,b"])],
)
def test_spaces_start_a_cell_unless_they_only_pad_the_delimiter(read, content, cells):
    [row] = read("in.csv", content)
    assert list(row.cells.values()) == cells


@pytest.mark.parametrize(("name", "header"), [("in.csv", "text\n"), ("in.txt", "")])
def test_an_empty_line_between_lone_prompts_keeps_its_place(read, name, header):
    assert questions(read(name, f"{header}One?\n\nTwo?\n")) == ["One?", "empty", "Two?"]


def test_json_keeps_its_types_and_a_chat_is_answered_at_its_last_question(read, tmp_path):
    chat = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
    given = [{"messages": chat, "n": 2**70, "x": {"y": [None, True, 0.1]}}, {"prompt": "é"}, {"other": 1}]
    rows = read("in.jsonl", "\n".join(map(json.dumps, given)), prompt=None, system="ours")
    assert [row.problem and [turn["content"] for turn in row.problem.messages] for row in rows] == [
        ["system", "user"],
        ["ours", "é"],
        None,
    ]
    assert rows[2].status == "missing_column"
    found = json.loads(written(rows, tmp_path / "out.json", "abc").read_text())
    assert found == [row | {"reply": reply} for row, reply in zip(given, "abc", strict=True)]


def test_parquet_keeps_its_types(read, tmp_path):
    given = pyarrow.table({"text": ["a"], "n": pyarrow.array([1], "int8"), "on": [datetime.date(2024, 1, 2)]})
    pyarrow.parquet.write_table(given, source := tmp_path / "in.parquet")
    found = pyarrow.parquet.read_table(written(read("in.parquet"), tmp_path / "out.parquet", ["x"], source))
    assert found.equals(given.append_column("reply", [["x"]]))


def test_no_reply_becomes_a_formula(read, tmp_path):
    rows, replies = read("in.csv", "text\na\nb\nc\n"), ["=1+1", "-1.5", "x;=2"]
    assert [row[1] for row in table(written(rows, tmp_path / "out.csv", replies))[1:]] == ["'=1+1", "-1.5", "x;=2"]
    assert '"x;=2"' in (tmp_path / "out.csv").read_text()
    sheet = openpyxl.load_workbook(written(rows, tmp_path / "out.xlsx", replies)).active
    assert [(cell.value, cell.data_type) for cell in sheet["B"][1:]] == [(reply, "s") for reply in replies]
    assert [row.cells["reply"] for row in read("out.xlsx")] == replies


def test_with_no_record_several_columns_are_not_guessed_at(read):
    with pytest.raises(StageError, match=r"has the columns a, b\. Say which make the prompt: --prompt COLUMN"):
        read("in.csv", "a,b\n1,2\n", prompt=None)
