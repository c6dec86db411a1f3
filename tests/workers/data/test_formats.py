import csv
import json
from pathlib import Path

import pytest

from workers.data.formats import to_problem
from workers.data.records import UnusableRow
from workers.data.settings import Columns, Source
from workers.data.sources import SourceReader
from workers.stage.errors import StageError

SHARED = Path(__file__).parents[4] / "shared" / "data"


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def problems_in(path, **columns):
    return [problem for _, problem in SourceReader(Source(path=str(path)), "train", Columns(**columns), 0, False)]


SYSTEM = {"role": "system", "content": "Be brief."}
MESSAGES = [SYSTEM, *chat("Hi", "Hello", "Bye", "Goodbye")]
SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}.get(turn["role"], "system"), "value": turn["content"]}
    for turn in MESSAGES
]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": MESSAGES},
        {"conversations": SHAREGPT},
        {"conversations": SHAREGPT[1:], "system": "Be brief."},
        {"conversations": SHAREGPT[1:], "system_prompt": "Be brief."},
        {"messages": json.dumps(MESSAGES)},
        {"messages": [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in MESSAGES]},
    ],
)
def test_a_chat_in_any_layout_is_the_same_messages(row):
    problem = to_problem(row, Columns())
    assert (problem.messages, problem.demonstration, problem.answer) == (MESSAGES[:2], MESSAGES[2:], None)


def test_t14_sharegpt_and_messages_files_train_the_same_tokens(tmp_path, miniature):
    from transformers import AutoTokenizer

    from workers.chat.renderer import Renderer

    renderer = Renderer(AutoTokenizer.from_pretrained(miniature()))
    (tmp_path / "sharegpt.json").write_text(json.dumps([{"conversations": SHAREGPT}], indent=2))
    (tmp_path / "messages.jsonl").write_text(json.dumps({"messages": MESSAGES}))
    [sharegpt], [messages] = (
        renderer.supervised_samples(problem.messages, problem.demonstration)
        for name in ("sharegpt.json", "messages.jsonl")
        for problem in problems_in(tmp_path / name)
    )
    assert sharegpt == messages
    assert sharegpt.tokens == renderer.tokenizer.apply_chat_template(MESSAGES)["input_ids"][:-1]  # all but a line end
    trained = [sharegpt.tokens[target] for target in sharegpt.targets]
    assert renderer.tokenizer.decode(trained) == "Hello<|im_end|>Goodbye<|im_end|>"


@pytest.mark.parametrize(("suffix", "line"), [("jsonl", 2), ("json", 3)])
def test_t14_a_bad_chat_is_named_by_its_line(tmp_path, suffix, line):
    rows = [json.dumps({"conversations": turns}) for turns in (SHAREGPT, [{"from": "robot", "value": "Beep"}])]
    path = tmp_path / f"chats.{suffix}"
    path.write_text("\n".join(rows) if suffix == "jsonl" else "[\n" + ",\n".join(rows) + "\n]")
    with pytest.raises(StageError, match=f"chats.{suffix}, line {line}: message 1 has the unknown role 'robot'"):
        problems_in(path)


@pytest.mark.parametrize(
    ("row", "columns", "prompt", "answer", "shown"),
    [
        ({"instruction": "Add", "input": "1 2", "output": "3"}, {}, chat("Add\n\n1 2"), None, "3"),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, {}, chat("a", "b", "c"), None, "d"),
        ({"prompt": "a", "completion": "b"}, {}, chat("a"), "b", "b"),
        ({"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]}, {}, chat("a", "b", "c"), None, "d"),
        ({"prompt": chat("a", "b", "c")}, {}, chat("a", "b", "c"), None, None),
        ({"problem": "a", "solution": "so b", "answer": "b"}, {}, chat("a"), "b", "so b"),
        ({"messages": chat("a", "b", "c", "so 4"), "answer": 4}, {}, chat("a", "b", "c"), "4", "so 4"),
        ({"q": "a", "y": 0, "system": "Linux"}, {"prompt": "q", "answer": "y"}, chat("a"), "0", "0"),
        (
            {"q": "a", "y": "b", "w": "so b"},
            {"prompt": "q", "answer": "y", "demonstration": "w"},
            chat("a"),
            "b",
            "so b",
        ),
        ({"Why?": "a", "Price ($)": 3}, {"prompt": "{why?} {Price ($)} {a: b}"}, chat("a 3 {a: b}"), None, None),
        ({"question": "a", "answer": "so\n#### 4"}, {"answer_pattern": "#### (.+)"}, chat("a"), "4", "so\n#### 4"),
        (
            {"First Name": "Ada", "age": 36},
            {"prompt": "Fill {{age}} for {first_name}", "answer": '{"age": {age}}'},
            chat("Fill {age} for Ada"),
            '{"age": 36}',
            '{"age": 36}',
        ),
    ],
)
def test_a_layout_gives_its_prompt_answer_and_demonstration(row, columns, prompt, answer, shown):
    problem = to_problem(row, Columns(**columns))
    assert (problem.messages, problem.answer) == (prompt, answer)
    assert problem.demonstration == ([{"role": "assistant", "content": shown}] if shown else [])


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"context": "a", "question": "b", "answer": "c"}, {}, "task.prompt='{context} {question}'"),
        ({"q": "a", "choices": ["b", "c"]}, {"prompt": "{q} A) {choices[0]}"}, r"names the column 'choices\[0\]'"),
        ({"prompt": chat("a", "Sure,"), "completion": "b"}, {}, "the prompt ends with a reply"),
    ],
)
def test_a_row_that_would_lose_a_part_of_itself_is_refused(row, columns, message):
    with pytest.raises(UnusableRow, match=message):
        to_problem(row, Columns(**columns))


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public data sets")
@pytest.mark.parametrize(
    ("name", "rows"), [("chat/sharegpt.json", 500), ("chat/alpaca.json", 91), ("gsm8k/test.jsonl", 1319)]
)
def test_public_data_loads_with_no_conversion(name, rows):
    problems = problems_in(SHARED / name)
    assert len(problems) == rows
    assert all(p.messages[-1]["role"] == "user" and p.demonstration[-1]["role"] == "assistant" for p in problems)


def table_of(tmp_path, **cells):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([cells, map(json.dumps, cells.values())])
    return tmp_path / "rows.csv"


def test_a_chat_as_json_in_a_prompt_cell_is_a_chat_and_other_json_is_text(tmp_path):
    (problem,) = problems_in(table_of(tmp_path, prompt=MESSAGES[:2], completion=MESSAGES[2:3]))
    assert (problem.messages, problem.demonstration) == (MESSAGES[:2], MESSAGES[2:3])
    (problem,) = problems_in(table_of(tmp_path, prompt=[{"role": "cook", "content": 1}], completion=1))
    assert problem.messages == chat('[{"role": "cook", "content": 1}]')


def test_a_dotted_name_reaches_into_an_object(tmp_path):
    row = {"meta": {"label": "a", "about": {"text": "Hi"}}}
    columns = {"prompt": "Say {meta.about.text}", "answer": "meta.label"}
    for problem in (to_problem(row, Columns(**columns)), *problems_in(table_of(tmp_path, id=1, **row), **columns)):
        assert (problem.messages, problem.answer) == (chat("Say Hi"), "a")
    assert to_problem(row | {"meta.label": "b"}, Columns(**columns)).answer == "b"
    with pytest.raises(UnusableRow, match="meta has the fields label, about"):
        to_problem(row, Columns(prompt="meta.text"))
