"""Pairs, labels, verl's rows, paths into lists and plain text."""

import json

import pytest

from workers.stage.errors import StageError


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


ASK, GOOD, BAD = user("The ferry is"), reply("late today."), reply("lost, sorry.")
TEXTS = {"chosen": GOOD["content"], "rejected": BAD["content"]}
WHOLE = {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}
PAIRS = {
    "text": {"prompt": "The ferry is", **TEXTS},
    "messages": {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
    "implicit messages": WHOLE,
    "implicit text": {name: f"The ferry is {text}" for name, text in TEXTS.items()},
    "transcripts": {name: f"\n\nHuman: The ferry is\n\nAssistant: {text}" for name, text in TEXTS.items()},
    "repeated prompt": {"prompt": "The ferry is", "messages": [ASK, GOOD], **WHOLE},
    "alpaca": {"instruction": "The ferry is", "input": "", **TEXTS},
    "objects": {"conversations": [ASK], "chosen": {"from": "gpt", "value": "late today."}, "rejected": json.dumps(BAD)},
    "openai": {"input": {"messages": [ASK], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "no roles": {
        "prompt": [ASK],
        "chosen": {"content": "late today."},
        "rejected": [{"type": "text", "text": BAD["content"]}],
    },
    "only rejected": {"messages": [ASK, GOOD], "rejected": BAD},
    "one column more": {"messages": [ASK, GOOD], "rejected_response": "lost, sorry."},
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_imitates_the_chosen_reply_and_keeps_the_rejected_one(load, name):
    [problem], reader = load([PAIRS[name]])
    assert (problem.messages, problem.answer, problem.demonstration, problem.rejected) == ([ASK], None, [GOOD], [BAD])
    assert reader.findings.unused_columns() == []


def test_the_replies_that_both_chats_share_are_the_prompt(load):
    opening = [user("Hello"), reply("Hi"), ASK]
    [problem], _ = load([{"chosen": [*opening, GOOD], "rejected": [*opening, BAD]}])
    assert (problem.messages, problem.demonstration, problem.rejected) == (opening, [GOOD], [BAD])


def test_the_tools_of_an_openai_pair_are_shown(load):
    row = PAIRS["openai"] | {"input": {"messages": [ASK], "tools": [{"name": "clock"}]}}
    assert load([row])[0][0].messages == [ASK | {"tools": [{"type": "function", "function": {"name": "clock"}}]}]


@pytest.mark.parametrize("setting", ["answer", "demonstration"])
@pytest.mark.parametrize("column", ["chosen", "best"])
@pytest.mark.parametrize("cell", [GOOD, [GOOD], [ASK, GOOD]])
def test_a_named_column_of_messages_is_not_trained_as_json(load, setting, column, cell):
    [problem], _ = load([{"q": "The ferry is", column: cell}], prompt="q", **{setting: column})
    assert (problem.messages, problem.demonstration) == ([ASK], [GOOD])
    assert problem.answer == (GOOD["content"] if setting == "answer" else None)


@pytest.mark.parametrize(("yes", "no"), [(True, False), ("TRUE", "FALSE"), (1, 0), ("good", "bad")])
@pytest.mark.parametrize("column", ["label", "kto_tag"])
@pytest.mark.parametrize(
    "layout",
    [
        lambda turn: {"messages": [ASK, turn]},
        lambda turn: {"messages": [ASK, turn, user("Thanks")]},
        lambda turn: {"prompt": [ASK], "completion": [turn]},
        lambda turn: {"prompt": ASK["content"], "completion": turn["content"]},
        lambda turn: {"instruction": ASK["content"], "output": turn["content"]},
    ],
)
def test_a_reply_with_a_bad_label_is_kept_and_is_neither_imitated_nor_the_answer(load, layout, column, yes, no):
    rows = [layout(GOOD) | {column: yes}, layout(BAD) | {column: no}, layout(BAD) | {column: None}]
    (good, bad), reader = load(rows)
    assert (good.messages, good.demonstration, good.rejected) == ([ASK], [GOOD], [])
    assert (bad.messages, bad.demonstration, bad.rejected, bad.answer) == ([ASK], [], [BAD], None)
    assert reader.dropped.counts == {"empty_label": 1}


@pytest.mark.parametrize(
    ("labelled", "settings"),
    [
        ([("not spam", 0), ("spam", 1)], {}),
        ([("No.", False), ("Yes.", True)], {}),
        ([("It is a bill.", 0), ("It is a refund.", 1), ("It is a loan.", 2)], {}),
        ([("It is a bill.", False), ("It is a loan.", True)], {"label_column": False}),
    ],
)
def test_a_label_that_is_a_class_rejects_nothing(load, labelled, settings):
    problems, reader = load([{"prompt": "Sort it", "output": text, "label": n} for text, n in labelled], **settings)
    assert [problem.answer for problem in problems] == [text for text, _ in labelled]
    assert reader.findings.unused_columns() == ["label"]


def test_any_column_can_be_the_label(load):
    rows = [{"q": "The ferry is", "a": "lost, sorry.", "vote": {"liked": 0}}]
    [problem], _ = load(rows, prompt="q", answer="a", label_column="vote.liked")
    assert (problem.demonstration, problem.rejected) == ([], [BAD])


def test_verl_rows_keep_their_nesting_for_rewards_and_have_nothing_to_imitate(load, tmp_path):
    import pyarrow.parquet

    columns = {
        "data_source": "ferries",
        "reward_model": {"style": "rule", "ground_truth": "12"},
        "extra_info": {"index": 0, "answer": "So 12", "stops": [{"port": "Hull"}]},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"prompt": [ASK], **columns}]), tmp_path / "a.parquet")
    [problem], _ = load(tmp_path / "a.parquet")
    assert (problem.messages, problem.answer, problem.demonstration, problem.info) == ([ASK], "12", [], columns)


EXAMPLES = {"instruction": "Halve", "examples": [{"input": "8", "output": "4"}, {"input": "2", "output": "1"}]}


@pytest.mark.parametrize("examples", [EXAMPLES["examples"], json.dumps(EXAMPLES["examples"])])
@pytest.mark.parametrize(("item", "asked", "answer"), [(0, "Halve 8", "4"), (-1, "Halve 2", "1")])
def test_a_path_enters_a_list_and_the_items_that_it_passes_over_are_counted(load, examples, item, asked, answer):
    paths = {"prompt": f"{{instruction}} {{examples.{item}.input}}", "answer": f"examples.{item}.output"}
    [problem], reader = load([EXAMPLES | {"examples": examples}], **paths)
    assert (problem.messages, problem.answer) == ([user(asked)], answer)
    assert "1 rows have more items in examples" in reader.findings.notes()[0]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"text": "Tides turn."}, {}),
        ({"id": 1, "Text": "Tides turn."}, {}),
        ({"b": "Tides turn."}, {"text_column": "b"}),
    ],
)
def test_plain_text_has_no_prompt(load, row, settings):
    [problem], _ = load([row], **settings)
    assert (problem.messages, problem.answer, problem.demonstration) == ([], None, [reply("Tides turn.")])


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"text": "a", "label": "b"}, {}, "no known format .* 'text_column: text'"),
        ({"text": "a", "meta": {"label": "b"}}, {}, "no known format"),
        ({"text": "a", "id": "b"}, {"answer": "id"}, "no known format"),
        ({"Story": "Two ferries left.", "Question": "How many?", "Answer": 2}, {}, "the column Story may belong"),
        (EXAMPLES, {}, "task.answer=examples.0.output"),
        (EXAMPLES, {"answer": "examples.output"}, "is a list. Say which item: examples.0.output"),
        (EXAMPLES, {"answer": "examples.2.output"}, r"has 2 item\(s\)"),
        ({"query": "Is it late?", "chosen": "It is.", "rejected": "It was."}, {}, "task.prompt=query"),
        (WHOLE | {"rejected": [user("Other"), BAD]}, {}, "do not reply to the same prompt"),
        (PAIRS["text"] | {"chosen": {"from": "robot", "value": "Beep"}}, {}, "neither text nor messages"),
        ({"messages": [ASK, GOOD], "kto_tag": "maybe"}, {}, "kto_tag is 'maybe'"),
    ],
)
def test_a_row_that_could_be_read_wrongly_is_refused(load, row, settings, message):
    with pytest.raises(StageError, match=message):
        load([row], **settings)


def test_a_system_column_of_typed_parts_is_text(load):
    parts = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind.", "cache_control": {}}]
    [problem], _ = load([{"system": parts, "messages": [ASK, GOOD]}])
    assert problem.messages == [{"role": "system", "content": "Be brief.\n\nBe kind."}, ASK]


def test_a_chat_as_numpy_prints_it_is_a_chat(load):
    [problem], _ = load([{name: f"[{ASK}\n {turns[1]}]" for name, turns in WHOLE.items()}])
    assert (problem.messages, problem.demonstration, problem.rejected) == ([ASK], [GOOD], [BAD])


def test_a_tag_is_refused_only_beside_the_image_that_it_stands_for(load):
    row = {"messages": [user("<image>Which ferry?"), GOOD]}
    assert load([row | {"images": []}])[0]
    with pytest.raises(StageError, match="the column images"):
        load([row | {"images": ["ferry.png"]}])


@pytest.mark.parametrize("names", ["A B C", "opa opb opc", "option_1 option_2 option_3"])
def test_a_question_is_not_asked_without_its_options(load, names):
    options = dict(zip(names.split(), ("oak", "elm", "fir"), strict=True)) | {"answer": "C"}
    assert load([{"question": "Which is green: oak, elm or fir?"} | options])[0]
    with pytest.raises(StageError, match=rf"A\) \{{{names.split()[0]}\}} B\)"):
        load([{"question": "Which is green?"} | options])


@pytest.mark.parametrize(
    ("more", "note"),
    [
        ({"completion": "lost, sorry.", "is_correct": False}, "label_column: is_correct"),
        ({"reward_model": {"ground_truth": ["late", "delayed"]}}, "set task.check"),
    ],
)
def test_a_cell_that_may_mean_something_else_is_pointed_out(load, more, note):
    _, reader = load([{"prompt": "The ferry is"} | more])
    assert note in reader.findings.notes()[0]


def test_a_folder_with_held_out_files_names_what_it_read(load, tmp_path):
    for name in ("train.csv", "test.csv"):
        (tmp_path / name).write_text("prompt,answer\nq,a\n")
    assert "test.csv" in load(tmp_path)[1].findings.notes()[0]
