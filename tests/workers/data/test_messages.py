"""Tools, calls, reasoning and loss marks, from each spelling in a file to the one message."""

import json

import pytest

from workers.stage.errors import StageError

FUNCTION = {"name": "tide", "description": "Tides", "parameters": {"properties": {"port": {"type": "string"}}}}
TOOL = {"type": "function", "function": FUNCTION}
CALLED = {"name": "tide", "arguments": {"port": "Hull"}}
AS_TEXT = {"name": "tide", "arguments": '{"port": "Hull"}'}
CALL = {"type": "function", "function": CALLED}
ASK, END = {"role": "user", "content": "High water?"}, {"role": "assistant", "content": "At six."}
RESULT = {"role": "tool", "content": "06:00"}
SHOWN = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT, END]


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


def around(*turns):
    return sharegpt(("human", "High water?"), *turns, ("gpt", "At six."))


def calling(**fields):
    return [ASK, {"role": "assistant", **fields}, RESULT, END]


GLAIVE = "SYSTEM: You help with access to the following functions. Use them if required -\n" + json.dumps(FUNCTION)
GLAIVE_CALL = """<functioncall> {"name": "tide", "arguments": '{"port": "Hull"}'} <|endoftext|>"""
HERMES = (
    f"Be kind. Signatures are within <tools> </tools> tags.\n<tools>\n{[TOOL]}\n</tools>\n"
    'Put each call within <tool_call> </tool_call> tags:\n<tool_call>\n{"name": <name>}\n</tool_call>'
)
HERMES_TURNS = around(
    ("gpt", f"<tool_call>\n{json.dumps(CALLED)}\n</tool_call>"), ("tool", "<tool_response>\n06:00\n</tool_response>")
)
TOOL_CHATS = {
    "openai": {"messages": calling(content=None, tool_calls=[{"function": AS_TEXT}]), "tools": [TOOL]},
    "objects": {"messages": calling(tool_calls=[CALL]), "tools": json.dumps([TOOL])},
    "calls as text": {"messages": calling(tool_calls=json.dumps([CALLED])), "tools": [json.dumps(FUNCTION)]},
    "quoted twice": {
        "messages": calling(tool_calls=[{"name": "tide", "arguments": json.dumps(AS_TEXT["arguments"])}]),
        "tools": TOOL,
    },
    "legacy": {"messages": calling(function_call=AS_TEXT), "functions": [FUNCTION]},
    "pandas": {"messages": repr(calling(content=None, tool_calls=[CALL])), "Tools": repr([TOOL])},
    "on a message": {"messages": [{"role": "system", "content": "", "tools": [TOOL]}, ASK, *SHOWN]},
    "sharegpt": {
        "conversations": around(("function_call", json.dumps(CALLED)), ("observation", "06:00")),
        "tools": json.dumps([FUNCTION]),
    },
    "typed parts": {"messages": calling(content=[{"type": "tool_call", "value": json.dumps(CALLED)}]), "tools": [TOOL]},
    "anthropic": {
        "messages": [
            ASK,
            {"role": "assistant", "content": [{"type": "tool_use", "name": "tide", "input": {"port": "Hull"}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": "06:00"}]},
            END,
        ],
        "tools": [{"name": "tide", "description": "Tides", "input_schema": FUNCTION["parameters"]}],
    },
    "hermes": {"conversations": sharegpt(("system", HERMES)) + HERMES_TURNS},
    "hermes with a column": {"conversations": sharegpt(("system", HERMES)) + HERMES_TURNS, "tools": [TOOL]},
    "glaive": {"conversations": sharegpt(("system", GLAIVE)) + around(("gpt", GLAIVE_CALL), ("tool", "06:00"))},
    "glaive's transcript": {
        "system": GLAIVE,
        "chat": f"USER: High water?\n\n\nASSISTANT: {GLAIVE_CALL}\n\nFUNCTION RESPONSE: 06:00\n\nASSISTANT: At six.",
    },
}


@pytest.mark.parametrize("name", TOOL_CHATS)
def test_a_tool_chat_in_any_spelling_is_the_same_messages(load, name):
    [problem], _ = load([TOOL_CHATS[name]])
    *system, asked = problem.messages
    assert (asked, problem.demonstration) == (ASK | {"tools": [TOOL]}, SHOWN)
    kept = {"hermes": ["Be kind."], "glaive": ["You help with access to the following functions."]}
    assert [turn["content"] for turn in system] == kept.get(name[:6], [])


def test_tool_markup_stays_as_typed_on_request(load):
    row = TOOL_CHATS["hermes with a column"]
    [problem], _ = load([row], tool_markup="keep")
    turns = [*problem.messages, *problem.demonstration]
    assert [turn["content"] for turn in turns] == [turn["value"] for turn in row["conversations"]]
    assert {name for turn in turns for name in turn} == {"role", "content"}


def test_ids_tie_a_result_to_its_call(load):
    result = RESULT | {"tool_call_id": "7", "name": "tide"}
    [problem], _ = load([{"messages": [ASK, {"role": "assistant", "tool_calls": [{"id": 7, **CALL}]}, result]}])
    assert problem.demonstration == [SHOWN[0] | {"tool_calls": [{"id": "7", **CALL}]}, result]


def test_words_and_calls_in_turns_of_their_own_are_one_reply(load):
    turns = around(("gpt", "Looking."), *[("function_call", json.dumps(CALLED))] * 2, ("observation", [1, 2]))
    [problem], _ = load([{"conversations": turns}])
    assert problem.demonstration[0] == {"role": "assistant", "content": "Looking.", "tool_calls": [CALL, CALL]}
    assert problem.demonstration[1:] == [{"role": "tool", "content": "[1, 2]"}, END]


def test_an_answer_leaves_the_calls_after_the_last_question_to_the_model(load):
    [problem], _ = load([{"messages": [ASK, *SHOWN], "answer": "six"}])
    assert (problem.messages, problem.demonstration) == ([ASK], SHOWN)


def test_the_nulls_that_parquet_adds_are_not_shown_or_trained(load, tmp_path):
    import pyarrow.parquet

    other = {"name": "moon", "description": "Phase", "parameters": {"properties": {"day": {"type": "integer"}}}}
    call = {"type": "function", "function": {"name": "moon", "arguments": {"day": 3}}}
    rows = [
        {"messages": [ASK, *SHOWN], "tools": [TOOL]},
        {"messages": calling(tool_calls=[call]), "tools": [{"type": "function", "function": other}]},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert [(p.messages, p.demonstration) for p in load(tmp_path / "rows.parquet")[0]] == [
        (p.messages, p.demonstration) for p in load(rows)[0]
    ]


def test_a_column_that_is_only_called_tools_is_left_unused(load):
    [problem], reader = load([{"prompt": "Hang a shelf", "completion": "Drill", "tools": "drill, level"}])
    assert ("tools" in problem.messages[0], reader.findings.unused_columns()) == (False, ["tools"])


def test_a_template_that_shows_the_tools_does_not_get_them_twice(load):
    [problem], _ = load([{"q": "When?", "tools": [FUNCTION]}], prompt="{tools} {q}")
    assert problem.messages == [{"role": "user", "content": f"{json.dumps([FUNCTION])} When?"}]


@pytest.mark.parametrize(
    "reply",
    [
        *({"content": "At six.", key: "Add."} for key in ("reasoning_content", "reasoning", "thinking")),
        {"content": [{"type": "reasoning", "value": "Add."}, {"type": "text", "value": "At six."}]},
        {"content": [{"type": "reasoning", "text": "Add."}, {"type": "output_text", "text": "At six."}]},
        {"content": [{"type": "thinking", "thinking": "Add."}, "At six."], "tool_calls": None},
    ],
)
def test_reasoning_in_any_spelling_is_apart_from_the_content(load, reply):
    [problem], _ = load([{"messages": [ASK, {"role": "assistant", **reply}]}])
    assert problem.demonstration == [END | {"reasoning_content": "Add."}]


def test_reasoning_in_a_column_or_a_turn_of_its_own_joins_the_reply(load):
    thought = {"role": "assistant", "channel": "analysis", "content": "Add."}
    rows = [{"prompt": "When?", "response": "At six.", "reasoning_content": "Add."}, {"messages": [ASK, thought, END]}]
    assert [problem.demonstration for problem in load(rows)[0]] == [[END | {"reasoning_content": "Add."}]] * 2


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"train": "False"}, {"weight": 0}, {"loss_weight": 0.0}, {"masked": True}]
)
def test_a_marked_reply_is_context_and_a_row_of_such_replies_is_counted(load, mark):
    wrong = {"role": "assistant", "content": "Never."}
    chats = [[ASK, wrong | mark, ASK, END | {"weight": 1}], [ASK, END, ASK, wrong | mark], [ASK, wrong | mark]]
    (first, second), reader = load([{"messages": chat} for chat in chats])
    assert (first.messages, first.demonstration) == ([ASK, wrong | {"loss": False}, ASK], [END])
    assert (second.messages, second.demonstration) == ([ASK], [END, ASK, wrong | {"loss": False}])
    assert reader.dropped.counts == {"no_trained_reply": 1}


def test_what_a_message_has_and_training_cannot_use_is_counted(load):
    rows = [{"messages": [ASK | {"weight": 1}, END | {"mood": "dry", "audio": None}]}] * 3
    problems, reader = load(rows)
    assert (problems[0].messages, problems[0].demonstration) == ([ASK], [END])
    loss, key = reader.findings.notes()
    assert loss.startswith("3 rows ask for loss on a user message")
    assert key.startswith("3 rows have the key 'mood' in a message")


@pytest.mark.parametrize(
    ("reply", "columns", "message"),
    [
        ({"weight": 0.5}, {}, "message 2 has weight 0.5"),
        ({"weight": 1, "train": False}, {}, "disagree"),
        ({"train_detail": [{"begin_offset": 0}]}, {}, "whole or not at all"),
        ({"tool_calls": [{"name": "tide", "arguments": '{"port": '}]}, {}, "arguments of tide in message 2"),
        ({"tool_calls": [{"name": "tide", "arguments": '{"port": NaN}'}]}, {}, "holds NaN"),
        ({"tool_calls": [{"arguments": {}}]}, {}, "not a function with a name"),
        ({"role": "function_call", "content": "tide(Hull)"}, {}, "not valid JSON"),
        ({"content": [{"type": "image_url", "value": "a.png"}]}, {}, "not text"),
        ({}, {"tools": '[{"name": "tide"'}, "list of tools is not valid JSON"),
        ({}, {"tools": [{"type": "web_search"}]}, "tool 1 is not a function"),
    ],
)
def test_what_cannot_be_trained_as_written_is_refused(load, reply, columns, message):
    with pytest.raises(StageError, match=f"line 1: .*{message}"):
        load([{"messages": [ASK, END | reply], **columns}])
