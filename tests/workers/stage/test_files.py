import math

import pytest

from workers.stage.files import read_jsonl, replacing_folder, write_jsonl
from workers.stage.shared_log import SharedLog


def test_rows_come_back_as_written(tmp_path):
    rows = [{"text": "caf\u00e9 \u2028 line\r\n"}, {"text": None}]
    write_jsonl(tmp_path / "new/rows.jsonl", rows)
    assert list(read_jsonl(tmp_path / "new/rows.jsonl")) == rows


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [1])
    with pytest.raises(ValueError, match="JSON"):
        write_jsonl(tmp_path / "rows.jsonl", [2, math.nan])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"rows.jsonl": "1\n"}


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    def fill(name):
        with replacing_folder(tmp_path / "folder") as partial:
            (partial / name).touch()

    fill("old")
    fill("new")
    with pytest.raises(FileNotFoundError):
        fill("no/such/place")
    assert [str(path.relative_to(tmp_path)) for path in sorted(tmp_path.rglob("*"))] == ["folder", "folder/new"]


def test_a_shared_log_gives_each_whole_row_once_even_after_a_torn_line(tmp_path):
    writer, reader = (SharedLog(tmp_path / "new/log.jsonl", "n") for _ in range(2))
    assert list(reader.new_rows()) == []
    writer.append({"n": 1})
    with writer.path.open("a") as file:
        file.write('{"n": 2, "te')
    assert list(reader.new_rows()) == [{"n": 1}]
    writer.append({"n": 3})
    assert list(reader.new_rows()) == [{"n": 3}]
