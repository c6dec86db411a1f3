import gzip
import json
import re

import pytest

from workers.data.problem import Problem
from workers.data.records import MAX_ROW_CHARACTERS
from workers.data.settings import Columns, Source
from workers.data.sources import SourceReader
from workers.stage.errors import StageError

NAMED = Columns(prompt="customer_text", answer="label")
ROWS = [("Café “twice”; why?", "007"), ('He said "no"\nand left', "NA"), ("How much, in €?", "1,000")]
BODY = 'Café “twice”; why?,007\n"He said ""no""\nand left",NA\n"How much, in €?","1,000"\n'
CSV = f"customer_text,label\n{BODY}"
SEMICOLONS = 'customer_text;label\n"Café “twice”; why?";007\n"He said ""no""\nand left";NA\nHow much, in €?;1,000\n'
TSV = 'customer_text\tlabel\nCafé “twice”; why?\t007\n"He said ""no""\nand left"\tNA\nHow much, in €?\t1,000\n'
OBJECTS = [{"customer_text": text, "label": label} for text, label in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
RUSSIAN = b"customer_text,label\n" + "Привет".encode("cp1251") + b",x\n"
EXPECTED = [
    Problem("", [{"role": "user", "content": text}], label, [{"role": "assistant", "content": label}], row)
    for (text, label), row in zip(ROWS, OBJECTS, strict=True)
]


@pytest.fixture
def read(tmp_path):
    def read(name, content, columns=NAMED, skip=False, **source):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        reader = SourceReader(Source(path=str(tmp_path / name), **source), "train", columns, 0, skip)
        return [problem for _, problem in reader], reader.dropped

    return read


SAVED_AS = {
    "clean.csv": CSV,
    "mark.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16_without_mark.csv": CSV.encode("utf-16-be"),
    "utf32.csv": CSV.encode("utf-32"),
    "windows.csv": CSV.encode("cp1252"),
    "semicolons.csv": SEMICOLONS,
    "excel_note.csv": f"sep=;\n{SEMICOLONS}",
    "blank_rows.csv": f"\ncustomer_text,label\n\n,\n{BODY} , \n",
    "title.csv": f"Tickets, exported in March\nlabel\n\n{CSV}",
    "headers.csv": f" Customer Text , LABEL\n{BODY}",
    "UPPER.CSV": CSV,
    "packed.csv.gz": gzip.compress(SEMICOLONS.encode("utf-16")),
    "clean.tsv": TSV,
    "unicode_text.txt": TSV.replace("\n", "\r\n").encode("utf-16"),
    "clean.jsonl": JSONL,
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "list.json": json.dumps(OBJECTS, indent=2).encode("utf-16"),
    "list.jsonl": json.dumps(OBJECTS),
    "columns.json": json.dumps({name: [row[name] for row in OBJECTS] for name in OBJECTS[0]}),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in OBJECTS)) for name in OBJECTS[0]}),
    "trailing_delimiters.csv": "customer_text,label\n" + BODY.replace("7\n", "7,\n").replace("NA", "NA,")[:-1] + ",",
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}, indent=2),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_problems_of_the_clean_file(read, name):
    assert read(name, SAVED_AS[name])[0] == EXPECTED


def test_parquet_gives_the_same_problems(read, tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), tmp_path / "made")
    assert read("rows.parquet", (tmp_path / "made").read_bytes())[0] == EXPECTED


BROKEN = {
    "comma.csv": (f"{CSV}Hello, you,greeting\n", r"line 6: the row has 3 cell\(s\), but the header on line 1 has 2"),
    "shifted.csv": ("customer_text,label,note\na,b,\nc,d,\nHello, you,greeting,\n", "line 4: the row has 4 cell"),
    "short.csv": (f"{CSV}Total: 3\n", r"line 6: the row has 1 cell"),
    "quote.csv": (f'customer_text,label\na,b\n"open,c\n{BODY}', "line 3: a quote is out of place or never closed"),
    "twice.csv": ("customer_text,label,Label\na,b,c\n", "line 1: 2 columns are named label"),
    "typo.csv": ("Report\ncustomer_txt;lable\na;b\n", "line 3: task.prompt names .* Did you mean customer_txt"),
    "mixed.csv": (CSV.encode() + "Caf\xe9,x\n".encode("cp1252"), "line 6: it is not valid UTF-8"),
    "marked.csv": (b"\xef\xbb\xbfcustomer_text,label\nCaf\xe9,x\n", "line 2: it is not valid UTF-8"),
    "russian.csv": (RUSSIAN, "line 2: .* name its encoding"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-12], "cut short"),
    "sheet.csv": (b"PK\x03\x04....", "Save the table as CSV"),
    "sheet.xlsx": (b"PK\x03\x04....", "not a readable Excel workbook"),
    "sheet.ods": (b"PK\x03\x04....", "not of a known format"),
    "text.parquet": (CSV, "not a readable Parquet file"),
    "cut.jsonl": (f'{JSONL}{{"customer_text": "a\n', "line 4: not valid JSON"),
    "number.jsonl": (f"{JSONL}7\n", "line 4: a row is a JSON object, not 7"),
    "key_twice.jsonl": ('{"customer_text": "a", "label": "b", "label": "c"}', "line 1: the key 'label' has two"),
    "half_emoji.jsonl": (r'{"customer_text": "\ud83d", "label": "b"}', "line 1: .* half of a character"),
    "deep.jsonl": ('{"label": ' + "[" * 200_000, "line 1: the row is nested too deeply"),
    "comma.json": (
        '[\n{"customer_text": "a", "label": "b"},\n{"customer_text": "a"\n "label": 1}]',
        "line 4: not valid",
    ),
    "cut.json": ('[\n{"customer_text": "a", "label": "b"},\n', "line 3: the list is never closed"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_name_line_and_cause(read, name):
    content, message = BROKEN[name]
    with pytest.raises(StageError, match=f"{re.escape(name)}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "opening"),
    [("a.csv", "customer_text,label\n"), ("a.jsonl", '\n{"label": "'), ("a.json", '[\n{"label": "')],
)
def test_a_row_beyond_the_limit_is_refused(read, name, opening):
    with pytest.raises(StageError, match="line 2: the row is longer than the limit"):
        read(name, opening + "x" * (MAX_ROW_CHARACTERS + 2_000_000))


def test_a_long_cell_within_the_limit_is_whole(read):
    assert len(read("a.csv", f"customer_text,label\n{'x' * 500_000},y\n")[0][0].messages[0]["content"]) == 500_000


def test_a_json_list_larger_than_the_read_buffer_loses_no_row(read):
    rows = [{"customer_text": f"{number} é " + "x" * 997, "label": number} for number in range(2500)]
    assert [problem.answer for problem in read("a.json", json.dumps(rows))[0]] == [str(n) for n in range(2500)]


def test_every_line_that_is_left_out_is_counted_by_reason(read):
    text = "Export\ncustomer_text,label\na,b\n\n,c\nd,\ncustomer_text,label\ne,f,g\n"
    problems, dropped = read("a.csv", text, skip=True)
    assert len(problems) == 1
    reasons = ["above_header", "blank", "empty_prompt", "empty_answer", "repeated_header", "wrong_cell_count"]
    assert dropped.counts == dict.fromkeys(reasons, 1)
    assert dropped.places["empty_answer"][0].endswith("a.csv, line 6")


@pytest.mark.parametrize("number", ["1.50", "1e5", "0.0000001", "1" * 30])
@pytest.mark.parametrize("layout", ["%s", "[%s,]"])
def test_a_json_number_stays_as_typed(read, number, layout):
    row = f'{{"customer_text": "a\tb", "label": {number}, "note": NaN}}'
    [problem], _ = read("a.json", layout % row)
    assert (problem.answer, problem.info["customer_text"], problem.info["note"]) == (number, "a\tb", None)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["£5", "Größe", "à la", "µm", "1234+5678-90=" * 9, '<meta charset="gb2312">'])
def test_a_short_file_with_few_accents_or_few_letters_is_read_rightly(read, text, encoding):
    [problem], _ = read("a.csv", f"label,customer_text\n1,{text}".encode(encoding))
    assert problem.messages[0]["content"] == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_after_a_megabyte_of_ascii_is_read_rightly(read, encoding):
    problems, _ = read("a.csv", f"customer_text,label\n{'x' * 1_200_000},a\nb,Café\n".encode(encoding))
    assert problems[1].answer == "Café"


def test_a_header_that_starts_like_a_binary_file_is_text(read):
    assert read("a.csv", b"BMI,customer_text,label\n20,a,Caf\xe9\n")[0][0].answer == "Café"


def test_utf8_far_into_a_windows_file_is_refused_and_not_garbled(read):
    with pytest.raises(StageError, match="line 2: it is not valid UTF-8"):
        read("a.csv", b"customer_text,label\n" + b"Caf\xe9 " * 100_000 + ",a\nb,Café\n".encode())


def test_quotes_in_an_unquoted_tsv_are_text(read):
    problems, _ = read("a.tsv", 'customer_text\tlabel\n"No" he said\tx\n"open\ty\n')
    assert [problem.messages[0]["content"] for problem in problems] == ['"No" he said', '"open']


def test_a_named_encoding_is_used(read):
    problems, _ = read("a.csv", RUSSIAN, encoding="cp1251")
    assert problems[0].messages[0]["content"] == "Привет"


@pytest.mark.parametrize("pattern", ["**/*.csv", "."])
def test_a_glob_or_a_folder_gives_all_its_files_in_order(tmp_path, pattern):
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "b.csv").write_text("customer_text,label\nb,2\n")
    (tmp_path / "a.csv").write_text("label,customer_text\n1,a\n")
    (tmp_path / "README.md").write_text("notes")
    reader = SourceReader(Source(path=str(tmp_path / pattern)), "train", NAMED, 0, False)
    assert [problem.answer for _, problem in reader] == ["1", "2"]


def test_a_folder_is_read_without_its_hidden_folders(tmp_path):
    folder = tmp_path / ".cache" / "data"
    (folder / ".ipynb_checkpoints").mkdir(parents=True)
    (folder / "a.csv").write_text("prompt,answer\na,new\n")
    (folder / ".ipynb_checkpoints" / "a-checkpoint.csv").write_text("prompt,answer\na,old\n")
    reader = SourceReader(Source(path=str(folder)), "train", Columns(), 0, False)
    assert [problem.answer for _, problem in reader] == ["new"]


def test_a_label_that_is_also_a_column_name_does_not_make_its_row_the_header(read):
    with pytest.raises(StageError, match="no known format has the columns text, label"):
        read("a.csv", "text,label\nhi,greeting\nwhy,question\nbroken,problem\n", Columns())


def test_a_quotation_over_two_rows_of_a_tsv_file_does_not_join_them(read):
    problems, _ = read("a.tsv", 'customer_text\tlabel\n"I went home.\tA\nThen I slept."\tB\n')
    assert [(p.messages[0]["content"], p.answer) for p in problems] == [('"I went home.', "A"), ('Then I slept."', "B")]


def test_rows_that_hold_lists_are_not_taken_apart(read):
    tagged = json.dumps({"words": ["a", "b"], "tags": ["O", "B"]}) + "\n"
    problems, _ = read("a.json", tagged * 2, Columns(prompt="Tag {words}", answer="tags"))
    assert [problem.answer for problem in problems] == ['["O", "B"]'] * 2
    nested = json.dumps({"story": "a", "qas": [{"question": "b", "answer": "c"}]}) + "\n"
    with pytest.raises(StageError, match="no known format has the columns story, qas"):
        read("a.jsonl", nested * 2, Columns())


def test_where_keeps_the_rows_with_those_values_and_counts_the_others(read):
    table = "customer_text,label,Year,checked\na,x,2023,TRUE\nb,x,2024,FALSE\nc,x,2024.0,TRUE\n"
    table += "d,x,2025,true\ne,x,2025,true\n"
    problems, dropped = read("rows.csv", table, where={"year": [2024, 2025], "checked": True}, rows=2)
    assert [problem.messages[0]["content"] for problem in problems] == ["c", "d"]
    assert dropped.counts == {"not_selected": 2}
    assert read("rows.csv", table, where={"yaer": 2024})[1].places["not_selected"][0].endswith("which has no yaer")
