"""Workbooks, documents, and folders that hold several kinds of file."""

import datetime
import re
import zipfile

import openpyxl
import pytest

from workers.stage.errors import StageError

HEADER = ["Prompt", "Answer"]


def workbook(path, change=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        page = book.create_sheet(title)
        for row in rows:
            page.append(row)
    change(book)
    book.save(path)
    return path


def answers(loaded):
    return [problem.answer for problem in loaded[0]]


CELLS = [
    (2500000, '0.0,,"M"', "2500000"),
    (42.0, "General", "42"),
    (0.1 + 0.2, "General", "0.3"),
    (1e-7, "General", "0.0000001"),
    (123456789012345, "General", "123456789012345"),
    (7, "000", "007"),
    (2.675, "0.00", "2.68"),
    (1.5, "0.0##", "1.5"),
    (0.125, "0.0%", "12.5%"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (1234, "#,##0\\ [$€-407];[Red]\\-#,##0", "1,234 €"),
    (1234, "0.00E+00", "1234"),
    ("007", "@", "007"),
    ("a_x000D_\nb ", "General", "a\nb"),
    (False, "General", "FALSE"),
    (datetime.datetime(2031, 3, 4), "mm-dd-yy", "2031-03-04"),
    (datetime.datetime(2031, 3, 4, 5, 6), "yyyy-mm-dd h:mm", "2031-03-04 05:06"),
    (datetime.time(5, 6, 7), "h:mm:ss", "05:06:07"),
    (datetime.timedelta(hours=30, minutes=5), "[h]:mm", "30:05"),
]


def test_a_cell_is_what_the_sheet_shows(load, tmp_path):
    def set_formats(book):
        for line, (_, form, _) in enumerate(CELLS, 2):
            book["A"].cell(line, 2).number_format = form

    path = workbook(tmp_path / "a.xlsx", set_formats, A=[HEADER, *(["q", value] for value, _, _ in CELLS)])
    assert answers(load(path)) == [text for _, _, text in CELLS]


def test_a_title_merged_cells_and_side_notes_do_not_change_the_rows(load, tmp_path):
    def change(book):
        book["A"].merge_cells("B1:C1")
        book["A"].merge_cells("C4:C5")
        book["A"].row_dimensions[5].hidden = True

    rows = [[None, "Quiz night"], [], [None, *HEADER], [None, "a", "x", "ask Bo"], [None, "b"], [], [None, *HEADER]]
    problems, reader = load(workbook(tmp_path / "a.xlsx", change, A=rows))
    assert [problem.info for problem in problems] == [{"prompt": "a", "answer": "x"}, {"prompt": "b", "answer": "x"}]
    assert reader.dropped.counts == {"above_header": 1, "blank": 2, "repeated_header": 1}
    assert re.search(r"no name in row 3: D\n.* 1 rows are hidden", "\n".join(reader.findings.notes()))


def test_a_formula_gives_its_value_and_is_refused_without_one(load, tmp_path):
    path = workbook(tmp_path / "a.xlsx", A=[HEADER, ["q", "=2+3"], ["Total", "=SUM(B2:B2)"]])
    with pytest.raises(StageError, match="row 2: the formula in B2 was never calculated"):
        load(path)
    with zipfile.ZipFile(path) as made, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as saved:
        for name in made.namelist():
            saved.writestr(name, re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>5</v>", made.read(name)))
    assert answers(load(tmp_path / "b.xlsx")) == ["5"]
    with pytest.raises(StageError, match="B2 shows the error #N/A"):
        load(workbook(path, A=[HEADER, ["q", "#N/A"]]))


def test_every_sheet_is_read_or_named(load, tmp_path):
    sheets = {"Notes": [["prompt", "what we ask"]], **{name: [HEADER, ["q", name]] for name in ("May", "June", "Old")}}
    path = workbook(tmp_path / "a.xlsx", lambda book: setattr(book["Old"], "sheet_state", "hidden"), **sheets)
    assert answers(loaded := load(path)) == ["May", "June"]
    assert re.search("sheets read: May, June; left out.*: Notes, Old", loaded[1].findings.notes()[0])
    assert answers(load(path, sheet="Old")) == ["Old"]
    with pytest.raises(StageError, match="Did you mean June"):
        load(path, sheet="Jun")


def test_every_file_of_a_folder_is_read_or_named(load, tmp_path):
    (tmp_path / "1.csv").write_text("prompt,answer\nq,csv\n")
    workbook(tmp_path / "2.xlsx", A=[HEADER, ["q", "xlsx"]])
    (tmp_path / "3.txt").write_text("prompt\tanswer\nq\ttxt\n")
    for name in (others := ["4.txt", "5.xls", "6.md", "~$2.xlsx"]):
        (tmp_path / name).write_text("Some words.")
    assert answers(loaded := load(tmp_path)) == ["csv", "xlsx", "txt"]
    assert loaded[1].findings.notes()[0].endswith(", ".join(str(tmp_path / name) for name in others))
    with pytest.raises(StageError, match=r"4\.txt is plain text, but .*1\.csv holds rows"):
        load(tmp_path / "[14].*")
    with pytest.raises(StageError, match=r"sheet is for \.xlsx"):
        load(tmp_path / "1.csv", sheet="A")


def texts(loaded):
    assert not any(problem.messages for problem in loaded[0])
    return [problem.demonstration[0]["content"] for problem in loaded[0]]


PROSE = [
    "Ports\n\nProblem\n\nBoats, it seems, sink.",
    "Slowly, it rose.\nThen, it fell.\nAt last, it turned.",
    "# Tides",
]


def test_a_folder_of_documents_is_plain_text_without_its_readme(load, tmp_path):
    for name, text in zip(("a.txt", "b.txt", "c.md", "README.md"), [*PROSE, "About"], strict=True):
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert texts(loaded := load(tmp_path)) == PROSE
    assert "README.md" in loaded[1].findings.notes()[0]


def test_a_long_document_is_cut_where_it_breaks_best_and_loses_nothing(load, tmp_path):
    (tmp_path / "a.md").write_text("One two. Three.\n\nFour five six. Seven eight nine ten eleven twelve\n" + "x" * 30)
    passages = ["One two. Three.", "Four five six.", "Seven eight nine ten", "eleven twelve", "x" * 25, "x" * 5]
    assert texts(load(tmp_path / "a.md", max_characters=25)) == passages


@pytest.mark.parametrize(
    "content",
    ["prompt\tanswer\nq\tx\n", "Export\nprompt;answer\nq;x\n", "prompt\nq\n", "prompt\tnote\nq\n", '{"prompt": "q"}\n'],
)
def test_a_txt_file_that_holds_rows_is_no_document(load, tmp_path, content):
    (tmp_path / "a.txt").write_text(content)
    assert [problem.messages for problem in load(tmp_path / "a.txt")[0]] == [[{"role": "user", "content": "q"}]]


@pytest.mark.parametrize(
    "content", ["text\tlabel\nhi\tgreeting\n", "mail,team\nhi,desk\n", "Hi there.\tdesk\nBye.\tdoor\n"]
)
def test_a_txt_table_with_unknown_columns_is_refused(load, tmp_path, content):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(StageError, match="no known format"):
        load(tmp_path / "a.txt")
