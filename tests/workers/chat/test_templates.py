from types import SimpleNamespace

import pytest

from benchmarks.templates import CHATS, TOOLS, judge, tokenizer_for
from tests.workers.chat.templates import (
    BARE_WORDS,
    CALL_STYLES,
    CHANNELS,
    NO_END_TOKEN,
    REASONING,
    STRIPS_THINKING,
    chatml,
    renderer_of,
    say,
    taught,
    with_calls,
)
from workers.chat.renderer import Renderer
from workers.data.problem import Problem
from workers.envs.env import Env, Reward
from workers.sampling.episode import Limits
from workers.sampling.rollout import rollout
from workers.sampling.sampler import Completion
from workers.stage.errors import StageError

ASK = say("user", "Tallest peak?")
THOUGHT = {
    "field": say("assistant", "Everest", reasoning_content="By height"),
    "inline": say("assistant", "<think>\nBy height\n</think>\n\nEverest"),
    "opened by a prompt": say("assistant", "By height</think>Everest"),
}
ALL = {"channels": CHANNELS, "no end": NO_END_TOKEN, "bare": BARE_WORDS, "reasoning": REASONING} | CALL_STYLES


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_the_whole_chats_tokens_are_trained_and_read_back(name, sentencepiece):
    tokenizer = tokenizer_for(ALL[name], sentencepiece)
    chats = ["plain", "two turns", "system"] + ["reasoning"] * (name in ("channels", "reasoning"))
    chats += ["tool"] * (name == "channels") + ["tool", "two calls"] * (name in CALL_STYLES)
    assert {chat: judge(tokenizer, CHATS[chat]) for chat in chats} == dict.fromkeys(chats, ("same", ""))


def test_the_comparison_finds_a_reply_that_is_encoded_apart(monkeypatch):
    def apart(self, text):
        prompt, mark, reply = text.rpartition("(assistant)\n")
        return [token for part in (prompt + mark, reply) for token in self.tokenizer.encode(part)]

    monkeypatch.setattr(Renderer, "_encode", apart)
    assert judge(tokenizer_for(BARE_WORDS, True), CHATS["plain"])[0] == "wrong"


def test_a_chat_on_a_sentencepiece_tokenizer_is_one_sample_with_no_stray_space():
    renderer, chat = renderer_of(BARE_WORDS, sentencepiece=True), CHATS["two turns"]
    (sample,) = renderer.supervised_samples(chat[:1], chat[1:])
    assert sample.tokens == renderer.tokenizer.apply_chat_template(chat)["input_ids"][: len(sample.tokens)]


def test_a_reply_marked_as_context_carries_no_loss():
    chat = [ASK, say("assistant", "K2", loss=False), say("user", "No."), say("assistant", "Everest")]
    ((text, trained),) = taught(renderer_of(chatml()), chat)
    assert ("K2<|close|>" in text, trained) == (True, "Everest<|close|>")


@pytest.mark.parametrize("form", THOUGHT)
@pytest.mark.parametrize(
    ("template", "kwargs", "reply"),
    [
        (REASONING, {}, "<think>By height</think>Everest<|close|>"),
        (STRIPS_THINKING, {}, "<think>\nBy height\n</think>\n\nEverest<|close|>"),
        (STRIPS_THINKING, {"opens": True}, "<think>\nBy height\n</think>\n\nEverest<|close|>"),
        (CHANNELS, {}, "<|on|>aside<|says|>By height<|over|><|from|>assistant<|on|>main<|says|>Everest<|out|>"),
    ],
)
def test_reasoning_is_trained_once_in_the_templates_own_markup(template, kwargs, reply, form):
    renderer = renderer_of(template, **kwargs)
    ((text, trained),) = taught(renderer, [ASK, THOUGHT[form]])
    if template == CHANNELS and form == "opened by a prompt":
        reply = "<|on|>main<|says|>By height</think>Everest<|out|>"  # To this template the tag is a word.
    assert text.partition("assistant")[2].lstrip("\n") == reply
    assert ("By height" in trained, renderer.notes) == (True, {})


@pytest.mark.parametrize(
    ("template", "kwargs", "form", "why"),
    [
        (REASONING, {"quick": True}, "field", "the prompt closes the thinking"),
        (REASONING, {"quick": True}, "inline", "the prompt closes the thinking"),
        (chatml(), {}, "field", "no place for it"),
    ],
)
def test_reasoning_that_cannot_be_trained_is_counted(template, kwargs, form, why):
    renderer = renderer_of(template, **kwargs)
    ((text, trained),) = taught(renderer, [ASK, THOUGHT[form]])
    assert (trained, "By height" in text) == ("Everest<|close|>", False)
    (note,) = renderer.counted_notes(5)
    assert note.startswith("In 1 of 5 rows, reasoning is not trained")
    assert why in note


def test_think_tags_are_ordinary_text_to_a_template_that_knows_no_reasoning():
    renderer, reply = renderer_of(chatml()), THOUGHT["inline"]
    assert taught(renderer, [ASK, reply])[0][1] == reply["content"] + "<|close|>"
    assert renderer.reply(renderer.reply_tokens(reply["content"]), renderer.prompt([ASK])) == reply


@pytest.mark.parametrize("style", CALL_STYLES)
def test_arguments_given_as_text_are_trained_as_the_object_is(style):
    renderer, (ask, reply, *_) = renderer_of(CALL_STYLES[style]), CHATS["tool"]
    function = {"name": "forecast", "arguments": '{"city":"São Paulo","days":1}'}
    as_text = reply | {"tool_calls": [{"type": "function", "function": function}]}
    assert taught(renderer, [ask, as_text]) == taught(renderer, [ask, reply])
    assert "[Tells the weather]" in taught(renderer, [ask, reply])[0][0]


def test_what_a_template_leaves_out_of_a_tool_chat_is_counted():
    template = chatml("{{ m.content if not m.tool_calls }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}")
    renderer, (ask, reply, *_) = renderer_of(template), CHATS["tool"]
    assert taught(renderer, [ask, reply | {"content": "Let me look."}])[0][1] == "forecast<|close|>"
    assert sorted(note.partition(".")[0] for note in renderer.notes) == [
        "the chat template does not show the tools",
        "the chat template leaves out the arguments of tool calls",
        "the chat template leaves out the text beside a reply's tool calls",
    ]


@pytest.mark.parametrize(
    ("template", "chat", "cause"),
    [
        (CHANNELS, "two calls", "leaves out 1 of the 2"),
        (
            with_calls("{{ c.function | tojson }}").replace("m.content", "m.content if m.role != 'tool'"),
            "tool",
            "a tool",
        ),
    ],
)
def test_a_chat_that_would_lose_a_call_or_a_result_is_refused_with_its_row(template, chat, cause):
    problem = Problem("p", CHATS[chat][:1], demonstration=CHATS[chat][1:])
    with pytest.raises(StageError, match=f"the row that asks 'Weather tomorrow\\?'.*{cause}"):
        renderer_of(template).samples_of(problem, 999)


@pytest.mark.parametrize("habit", ["{{ raise_exception('Two roles') if m.role == 'system' }}{{ m.content }}", None])
def test_system_text_opens_the_users_turn_where_the_template_refuses_or_drops_it(habit, capsys):
    renderer = renderer_of(chatml(habit or "{{ m.content if m.role != 'system' }}"))
    prompts = [renderer.prompt([say("system", "Be exact."), ASK]) for _ in range(2)]
    assert (
        renderer.tokenizer.decode(prompts[1])
        == "<|open|>user\nBe exact.\n\nTallest peak?<|close|>\n<|open|>assistant\n"
    )
    assert capsys.readouterr().out.count("no system role") == 1


def test_a_template_that_reads_the_clock_always_reads_one_date():
    renderer = renderer_of(chatml(before="{{ strftime_now('%d %b %Y') }}"))
    assert renderer.tokenizer.decode(renderer.prompt([ASK])).startswith("26 Jul 2024<|open|>")


def test_an_end_token_inside_a_reply_is_counted():
    renderer = renderer_of(chatml())
    taught(renderer, [ASK, say("assistant", "Everest<eos> and more")])
    assert list(renderer.notes) == ["a reply's text holds an end token, which teaches the model to stop there"]


def read(renderer, text, history):
    return renderer.reply(renderer.tokenizer.encode(text), renderer.prompt(history), history)


def test_a_malformed_call_stays_in_the_content():
    text = 'Wait. <|do|>{"name": "forecast", "arguments": {"city": }<|od|>'
    assert read(renderer_of(CALL_STYLES["json"]), text + "<|close|>", CHATS["tool"][:1]) == say("assistant", text)


def test_calls_leave_the_content_only_where_tools_were_offered():
    renderer, text = renderer_of(CALL_STYLES["json"]), 'Wait. <|do|>{"name":"forecast","arguments":{}}<|od|>'
    calls = [{"type": "function", "function": {"name": "forecast", "arguments": {}}}]
    assert read(renderer, text, [ASK | {"tools": TOOLS}]) == say("assistant", "Wait.", tool_calls=calls)
    assert read(renderer, text, [ASK]) == say("assistant", text, tool_calls=calls)


def test_a_tokenizers_own_response_template_reads_the_reply():
    renderer = renderer_of(chatml())
    fields = {"thinking": {"open": "((", "close": "))", "content": "text"}, "content": {"content": "text"}}
    renderer.tokenizer.response_template = {"start_anchor": "<|open|>assistant\n", "fields": fields}
    assert read(renderer, "((By height))Everest<|close|>", [ASK]) == THOUGHT["field"]


class Replays(Env):
    def __init__(self, chat):
        self._chat = chat

    def step(self, problem, conversation):
        wanted = self._chat[len(conversation) - 1]
        assert {name: value for name, value in conversation[-1].items() if name != "token_ids"} == wanted
        return self._chat[len(conversation) :][:1] or Reward(1.0)


@pytest.mark.parametrize(
    ("template", "chat", "drawn"),
    [
        (chatml(), "two turns", "Lima it is.<|close|>That is N'Djamena.<|close|>"),
        (NO_END_TOKEN, "two turns", "Lima it is.<|me|>That is N'Djamena.<|me|>"),
        (CHANNELS, "two turns", "<|on|>main<|says|>Lima it is.<|on|>main<|says|>That is N'Djamena.<|out|>"),
        (
            CHANNELS,
            "tool",
            ' to=forecast<|says|>{"city": "São Paulo", "days": 1}<|wait|><|on|>main<|says|>Rain later.<|out|>',
        ),
    ],
)
def test_a_rollout_has_the_turns_as_the_template_writes_them(template, chat, drawn):
    renderer, chat = renderer_of(template), CHATS[chat]
    samples = (renderer.supervised_samples(chat[:at], [chat[at]])[0] for at in (1, 3))
    replies = (sample.tokens[sample.targets[0] :] for sample in samples)
    sampler = SimpleNamespace(sample=lambda *_: [Completion(tokens := next(replies), [-1.0] * len(tokens), "stop")])
    ((episode,),) = rollout([Problem("p", chat[:1])], Replays(chat), sampler, renderer, Limits(99, 999), seeds=["0"])
    assert episode.tokens == renderer.supervised_samples(chat[:3], chat[3:])[0].tokens
    assert renderer.tokenizer.decode([episode.tokens[at] for at in episode.sampled]) == drawn
    assert (episode.reward.value, len(episode.logprobs)) == (1.0, len(episode.sampled))


def test_plain_text_is_trained_whole_in_windows_and_has_no_prompt():
    renderer, text = renderer_of(chatml()), "A ridge runs north, and the col lies under it."
    samples = renderer.samples_of(Problem("p", [], demonstration=[say("assistant", text)]), 8)
    assert max(len(sample.tokens) for sample in samples) == 8
    assert renderer.tokenizer.decode([s.tokens[at] for s in samples for at in s.targets]) == text + "<eos>"
    with pytest.raises(StageError, match="plain text has no prompt"):
        renderer.prompt([])
