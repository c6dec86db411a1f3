"""Replies that are not as a template would write them, whether a file has them or a model draws them."""

import pytest

from tests.workers.chat.templates import (
    CALL_STYLES,
    CHANNELS,
    EACH_ARGUMENT,
    STRIPS_THINKING,
    chatml,
    renderer_of,
    say,
    taught,
    with_calls,
)
from workers.stage.errors import StageError

_ARGUMENTS = {"code": {"type": ["string", "null"]}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
_BOOK = {"name": "book", "description": "Books", "parameters": {"type": "object", "properties": _ARGUMENTS}}
ASK = say("user", "A table for two?")
WITH_TOOL = ASK | {"tools": [{"type": "function", "function": _BOOK}]}
CALL = '<|do|>{"name": "book", "arguments": {"seats": 2}}<|od|>'
OWN_QUOTES = with_calls(
    "<|do|>{{ c.function.name }}{{ '{' }}" + EACH_ARGUMENT + "{{ k }}:{{ '<|q|>' ~ v ~ '<|q|>' if v is string else v }}"
    "{{ '' if loop.last else ',' }}{% endfor %}}<|od|>"
)


def book(**arguments):
    return {"type": "function", "function": {"name": "book", "arguments": arguments}}


def read(renderer, text, question=WITH_TOOL):
    return renderer.reply(renderer.tokenizer.encode(text), renderer.prompt([question]), [question])


@pytest.mark.parametrize("content", ["Yes. <think>Or no?</think> At six.", "End </think> after <think>.", "<think>Hm"])
def test_think_tags_that_are_no_opening_block_are_trained_as_text_and_counted(content):
    renderer = renderer_of(STRIPS_THINKING)
    assert taught(renderer, [ASK, say("assistant", content)])[0][1] == content + "<|close|>"
    assert ["trained as text" in note for note in renderer.notes] == [True]


def test_thinking_that_is_closed_at_once_follows_the_prompts_own_tokens():
    renderer = renderer_of(STRIPS_THINKING, opens=True)
    (sample,) = renderer.supervised_samples([ASK], [say("assistant", "Yes")])
    assert sample.tokens[: sample.targets[0]] == renderer.prompt([ASK])
    assert taught(renderer, [ASK, say("assistant", "Yes")])[0][1] == "</think>\n\nYes<|close|>"


def test_reasoning_that_a_template_shows_only_beside_calls_is_trained_and_read_in_any_reply():
    aside = "{{ '<|mull|>' ~ m.reasoning_content ~ '<|llum|>' if m.reasoning_content and m.tool_calls }}{{ m.content }}"
    renderer = renderer_of(CALL_STYLES["json"].replace("{{ m.content }}", aside))
    reply, text = say("assistant", "Yes", reasoning_content="One is free"), "<|mull|>One is free<|llum|>Yes<|close|>"
    assert (taught(renderer, [ASK, reply])[0][1], read(renderer, text, ASK)) == (text, reply)


def test_a_second_thought_is_reasoning_too():
    text = "<|on|>aside<|says|>{}<|over|><|from|>assistant"
    text = text.format("Full?") + text.format("No.") + "<|on|>main<|says|>Yes<|out|>"
    assert read(renderer_of(CHANNELS), text) == say("assistant", "Yes", reasoning_content="Full?\n\nNo.")


def test_channels_that_only_the_model_writes_are_not_content():
    template = CHANNELS.replace("<|on|>main", "<|channel|>final").replace("<|says|>", "<|message|>")
    preamble = "<|channel|>commentary<|message|>Booking.<|over|><|from|>assistant"
    reply = read(renderer_of(template), preamble + " to=book<|message|>{}<|wait|>")
    assert reply == say("assistant", "Booking.", tool_calls=[book()])
    assert read(renderer_of(template), "<|channel|>final <|constrain|>json<|message|>[2]<|out|>")["content"] == "[2]"


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"{CALL}\nBooked.", "Booked.", 1),
        (f"First {CALL} then {CALL}", "First\nthen", 2),
        (CALL + "<|do|>{seats}<|od|>", "<|do|>{seats}<|od|>", 1),
        (f"<|python_tag|>{CALL}", "", 1),
    ],
)
def test_what_follows_a_call_stays_in_the_content(text, content, calls):
    reply = read(renderer_of(CALL_STYLES["json"]), text + "<|close|>")
    assert reply == say("assistant", content, tool_calls=[book(seats=2)] * calls)


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (OWN_QUOTES, "{who:{a:[1,{b:None}],c:<|q|>x},y:'<|q|>},code:None}"),
        (CALL_STYLES["python"], """(who={'a': [1, {"b": null}], 'c': "x},y:'"}, code=None)"""),
    ],
)
def test_nested_arguments_are_read_to_their_own_bracket(template, written):
    reply = read(renderer_of(template), f"<|do|>book{written}<|od|><|close|>")
    assert reply["tool_calls"] == [book(who={"a": [1, {"b": None}], "c": "x},y:'"}, code=None)]


@pytest.mark.parametrize("value", ["1066", None])
def test_an_optional_text_stays_a_text(value):
    renderer, reply = renderer_of(CALL_STYLES["tags"]), say("assistant", "", tool_calls=[book(code=value, note=value)])
    assert read(renderer, taught(renderer, [WITH_TOOL, reply])[0][1]) == reply


@pytest.mark.parametrize(
    ("text", "question", "reply"),
    [
        ("<think>It is six", ASK, say("assistant", "", reasoning_content="It is six")),
        ("<|do|>[2]<|od|><|close|>", WITH_TOOL, say("assistant", "<|do|>[2]<|od|>")),
        ('<|do|>{"name": "book"}', WITH_TOOL, say("assistant", '<|do|>{"name": "book"}')),
        (CALL + "<|close|>", ASK, say("assistant", CALL, tool_calls=[book(seats=2)])),
        (CALL + "<|close|>", WITH_TOOL, say("assistant", "", tool_calls=[book(seats=2)])),
    ],
)
def test_a_response_template_keeps_to_the_same_rules(text, question, reply):
    renderer = renderer_of(CALL_STYLES["json"].replace("m.content", "m.content.rpartition('</think>')[2]"))
    calls = {"open": "<|do|>", "close": "<|od|>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    renderer.tokenizer.response_template = {"start_anchor": "<|open|>assistant\n", "fields": fields}
    assert read(renderer, text, question) == reply


def test_a_rollout_goes_on_after_replies_that_the_template_would_refuse():
    refuses = "{{ raise_exception('No') if m.tool_calls | length > 1 or '<|do|>' in m.content }}{{ m.content }}"
    renderer = renderer_of(CALL_STYLES["json"].replace("{{ m.content }}", refuses))
    twice = say("assistant", "", tool_calls=[book(), book()])
    chat = [WITH_TOOL, say("assistant", "<|do|>{"), say("user", "Again."), twice]
    bridge = renderer.bridge(chat, [renderer.end_id], [say("tool", "done")])
    assert renderer.tokenizer.decode(bridge) == "<|close|>\n<|open|>tool\ndone<|close|>\n<|open|>assistant\n"


def test_an_environments_system_message_that_the_template_moves_to_the_start_is_refused():
    first = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    renderer = renderer_of(chatml("{{ m.content if m.role != 'system' }}", before=first))
    with pytest.raises(StageError, match="moves to the chat's start"):
        renderer.bridge([ASK, say("assistant", "Yes")], [renderer.end_id], [say("system", "Be curt."), ASK])


def test_a_result_gets_the_name_of_the_call_that_its_id_names():
    renderer = renderer_of(CALL_STYLES["json"].replace("{{ m.content }}", "{{ m.name }}:{{ m.content }}"))
    pay = {"id": "2", "type": "function", "function": {"name": "pay", "arguments": {}}}
    results = [say("tool", "paid", tool_call_id="2"), say("tool", "booked", tool_call_id="1")]
    prompt = renderer.prompt([WITH_TOOL, say("assistant", "", tool_calls=[book() | {"id": "1"}, pay]), *results])
    assert "pay:paid<|close|>\n<|open|>tool\nbook:booked" in renderer.tokenizer.decode(prompt)
