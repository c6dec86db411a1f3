"""Scripted policies call real tools, through the real rollout and renderer."""

import json
from pathlib import Path

import pytest
from pydantic import ValidationError

from tests.workers.chat.templates import chatml, renderer_of, say
from workers import bootstrap, corpus
from workers.chat.offering import with_tools
from workers.data.generators import refunds
from workers.data.problem import Problem, read_split
from workers.envs.load import load_env
from workers.envs.settings import EnvSettings
from workers.envs.user_code import load_reference
from workers.evaluation.evaluator import _prediction
from workers.evaluation.held_out import _canned_replies
from workers.evaluation.rejection_sampling import _demonstrated
from workers.evaluation.robustness import perturbed
from workers.sampling.episode import Limits
from workers.sampling.rollout import rollout
from workers.sampling.sampler import Completion
from workers.stage.errors import StageError
from workers.stage.files import read_result, write_jsonl

SHOP = Path(__file__).with_name("shop.py")
PROBLEM = Problem("p", [say("user", "Go.")], "3", info={"target": 10, "note": "x"})
RENDERER = renderer_of(chatml())


class Script:
    def __init__(self, replies):
        self.replies = replies

    def sample(self, requests, temperature):
        turns = (RENDERER.tokenizer.decode(each.prompt).count("<|open|>assistant") - 1 for each in requests)
        drawn = [RENDERER.reply_tokens(self.replies[turn]) for turn in turns]
        return [Completion(tokens, [0.0] * len(tokens), "stop") for tokens in drawn]


def call(name, **arguments):
    return f"<call>{name} {json.dumps(arguments)}</call>"


def play(names, replies, problem=PROBLEM, reward="exact", group_size=1, **episodes):
    env = load_env(EnvSettings(tools=[f"{SHOP}:{name}" for name in names.split()], reward=reward, episodes=episodes))
    try:
        return rollout(
            [problem], env, Script(replies), RENDERER, Limits(999, 9999), seeds=["s"], group_size=group_size
        )[0]
    finally:
        env.close()


def heard(episode):
    return [message["content"] for turn in episode.turns for message in turn.feedback]


@pytest.fixture(autouse=True)
def events():
    events, release = (load_reference(f"{SHOP}:{name}") for name in ("EVENTS", "RELEASE"))
    events.clear()
    release.clear()
    yield events
    release.set()


def test_calls_are_answered_until_a_reply_has_none_and_only_sampled_tokens_carry_loss():
    replies = [call("add", a=1, b=2) + call("nap", seconds=0), call("misbehave", how="rich"), "3"]
    (episode,) = play("FUNCTIONS", replies)
    assert heard(episode) == ["3.0", "awake", '{"on": "2024-01-02", "n": 3}']
    assert (episode.reward.value, episode.reward.correct) == (1, True)
    assert (episode.reward.parts["tool_calls"], episode.reward.parts["tool_failures"]) == (3, 0)
    trained = RENDERER.tokenizer.decode([episode.tokens[at] for at in episode.sampled])
    assert trained == "".join(f"{reply}<|close|>" for reply in replies)


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (call("sub"), "unknown", "no tool sub. Tools: add, misbehave, nap"),
        (call("add", c=1), "bad_arguments", "add(a, b, unit): a is missing; there is no argument c"),
        (call("add", a="1"), "bad_arguments", "a: Input should be a valid integer"),
        (call("add", a=1, unit="lb"), "bad_arguments", "'kg' or 'g'"),
        (call("misbehave", how="well"), "bad_arguments", 'must be one of ["raise"'),
        ('<call>add {"a": </call>', "malformed", "could not be read"),
        (call("add", a=1) + "<call>add(1)</call>", "malformed", "1.5\nError: that tool call could not be read"),
        (call("misbehave", how="raise"), "exception", "KeyError: 'gone'"),
        (call("misbehave", how="late"), "exception", "TimeoutError: its own"),
        (call("misbehave", how="exit"), "exception", "SystemExit(3)"),
        (call("nap", seconds=-1), "exception", "SystemExit(3)"),
        (call("misbehave", how="object"), "bad_result", "not JSON"),
        (call("misbehave", how="nan"), "bad_result", "not JSON"),
    ],
)
def test_a_failed_call_is_a_message_and_a_metric_and_the_episode_goes_on(reply, kind, words):
    (episode,) = play("FUNCTIONS", [reply, call("nap", seconds=0), "3"])
    assert words in heard(episode)[0]
    assert heard(episode)[1:] == ["awake"]
    counted = {name for name, value in episode.reward.parts.items() if value}
    assert counted == {"exact", "tool_calls", "tool_failures", f"tool_{kind}"}


def test_a_result_with_half_a_character_can_be_saved(tmp_path):
    (episode,) = play("FUNCTIONS", [call("misbehave", how="half"), "3"])
    write_jsonl(tmp_path / "rows.jsonl", [_prediction(episode)])
    assert heard(episode) == ["a?"]


@pytest.mark.parametrize("reply", [call("misbehave", how="hang"), call("nap", seconds=999)])
def test_a_call_that_hangs_times_out_and_a_coroutine_is_cancelled(reply):
    (episode,) = play("FUNCTIONS", [reply, "3"], tool_timeout=0.2)
    assert "did not answer within 0.2 s" in heard(episode)[0]
    assert (episode.reward.value, episode.reward.parts["tool_timeout"]) == (1, 1)
    assert "nap" not in reply or load_reference(f"{SHOP}:RELEASE").wait(30)


def test_each_episode_has_an_instance_that_stays_in_one_thread_from_its_row_to_its_reward(events):
    replies = [call("pay", amount=2), call("add", a=1) + call("pay", amount=3), "Done"]
    for episode in play("Till add", replies, reward="environment", group_size=3):
        assert episode.conversation[0]["content"] == "Go. Reach 10."
        assert [tool["function"]["name"] for tool in episode.conversation[0]["tools"]] == ["add", "pay"]
        assert (heard(episode), episode.reward.value) == (["2", "1.5", "5"], 0.5)
    assert events.count({"answer": "3", "note": "x", "prompt": PROBLEM.messages}) == events.count("closed") == 3


def test_an_instance_whose_call_hangs_is_still_closed(events):
    (episode,) = play("Till", [call("pay", amount=-1), "3"], tool_timeout=0.2)
    assert "did not answer" in heard(episode)[0]
    assert "closing" in events


def test_async_hooks_are_awaited_a_close_with_arguments_is_a_tool_and_a_cut_off_episode_is_paid():
    (episode,) = play("Desk", [call("close", ticket=1)] * 2, reward="environment", max_turns=2)
    assert (episode.reward.value, episode.stop_reason, episode.reward.correct) == (2, "max_turns", None)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("undescribed", "cannot describe the tool undescribed.*argument 'a'"),
        ("starred", "called by keyword"),
        ("Till Desk", "one class"),
        ("add FUNCTIONS", "two tools named add"),
        ("Idle", "there is no tool in"),
        ("Configured", "give url a default"),
        ("NUMBER", "must be a function, a class or a list"),
        ("Till", "Till.reset needs target, and row q has only answer, prompt"),
    ],
)
def test_tools_that_cannot_work_are_refused(names, words):
    with pytest.raises(StageError, match=words):
        play(names, ["3"], Problem("q", PROBLEM.messages, "3"))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def tool(a: int): ...", "line 2: the tool tool has no docstring"),
        ('def tool(a):\n "Adds."', "has no type hint for a"),
        ('async def add(*, a: int):\n "Adds a: one."\ntool = [add]', "the tool add does not describe a"),
        ("class tool:\n def reset(self): ...\n def _help(self): ...\n def pay(self): ...", "pay has no docstring"),
        ("@heavy.describe\ndef tool(a): ...", None),
        ("def tool(a): ...\nif heavy: tool = heavy.tool", None),
        ("def tool(): ...\ntool.__doc__ = heavy.TEXT", None),
        ("class tool(heavy.Shop):\n def pay(self): ...", None),
    ],
)
def test_what_the_source_shows_a_tool_to_lack_is_found_without_importing_it(tmp_path, source, words):
    (tmp_path / "mine.py").write_text(f"import heavy\n{source}\n")
    given = {"data": tmp_path, "output_dir": tmp_path, "tools": [f"{SHOP}:Till", f"{tmp_path}/mine.py:tool"]}
    if words:
        with pytest.raises(ValidationError, match=words):
            corpus.Settings(**given)
    else:
        assert corpus.Settings(**given).tools == given["tools"]


def calling(name, **arguments):
    return say("assistant", "", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


@pytest.fixture
def build(tmp_path):
    """A corpus of chats, each of which begins with the given reply."""

    def build(first=None, **columns):
        turns = [first or calling("add", a=1, b=2), say("tool", "3"), say("assistant", "3")]
        write_jsonl(tmp_path / "a.jsonl", ({"messages": [say("user", f"Q{n}"), *turns], **columns} for n in range(30)))
        bootstrap.run(bootstrap.Settings(output_dir=tmp_path / "raw", train=[str(tmp_path / "a.jsonl")]))
        corpus.run(corpus.Settings(data=tmp_path / "raw", output_dir=tmp_path, tools=f"{SHOP}:add"))
        return read_split(tmp_path, "sft")[0]

    return build


def test_sft_is_prompted_as_episodes_are_and_a_logs_answer_is_its_last_reply(build):
    problem = build()
    (right,), (wrong,) = (play("add", [call("add", a=2, b=1), answer], problem) for answer in "34")
    (sample,) = RENDERER.samples_of(problem, 9999)
    assert sample.tokens[: sample.targets[0]] == right.tokens[: right.prompt_length]
    assert (right.reward.correct, wrong.reward.correct) == (True, False)
    assert _canned_replies([problem])["majority"] == ["3"]
    (unfinished,) = play("add", ["3" + call("add", a=1, b=2)], problem, max_turns=1)
    assert unfinished.reward.value == 0


def test_rows_that_disagree_with_the_tools_are_refused_by_their_place(build, tmp_path):
    with pytest.raises(StageError, match=r"a.jsonl, line \d+ calls sub, and task.tools has add\(a, b, unit\)"):
        build(calling("sub"))
    with pytest.raises(StageError, match="has bad arguments for add"):
        build(calling("add", a="one"))
    with pytest.raises(StageError, match=r"offers add\(\), and task.tools has"):
        build(tools=[{"name": "add"}])
    build(calling("sub") | {"loss": False})
    reworded = build(tools=[{"name": "add", "parameters": {"properties": {"a": {}, "b": {}, "unit": {}}}}])
    assert reworded.messages[0]["tools"][0]["function"]["description"] == "Add."
    assert read_result(tmp_path)["alerts"] == ["30 rows describe the tools in other words, and get those of task.tools"]


def test_an_own_demonstration_teaches_the_recovery_and_not_the_failed_calls():
    (episode,) = play("add", ["<call>add(", call("sub"), call("add", a=3), "3"])
    (sample,) = RENDERER.samples_of(_demonstrated(PROBLEM, _prediction(episode)), 9999)
    assert sample.tokens == episode.tokens
    assert RENDERER.tokenizer.decode([sample.tokens[at] for at in sample.targets]) == (
        f"{call('add', a=3)}<|close|>3<|close|>"
    )


@pytest.mark.parametrize("kind", ["typos", "case", "spacing"])
def test_a_perturbed_prompt_keeps_what_the_agent_must_look_up(kind):
    opening = with_tools([say("user", "Please refund aB-12x for Maria Lopez today")], [{"function": {"name": "find"}}])
    for seed in range(8):
        (asked,) = perturbed(Problem("p", opening, "3", [calling("find", who="Maria Lopez")]), kind, seed).messages
        assert asked["content"] != opening[0]["content"]
        assert "aB-12x" in asked["content"]
        assert "Maria Lopez" in asked["content"]


def test_refunds_share_no_order_between_splits_and_only_training_logs_are_flawed():
    sizes = {"train": 7000, "validation": 1000, "test": 1000}
    splits = {split: list(refunds.generate(split, rows, seed)) for seed, (split, rows) in enumerate(sizes.items())}
    assert len({each.info["order"] for problems in splits.values() for each in problems}) == 9000
    flawed = {name: [each.demonstration[-1]["content"] != each.answer for each in own] for name, own in splits.items()}
    assert {name: round(sum(own) / len(own), 1) for name, own in flawed.items()} == {
        "train": 0.6,
        "validation": 0,
        "test": 0,
    }


def test_an_answer_column_is_no_verdict_beside_get_reward(tmp_path):
    (tmp_path / "lamp.py").write_text(
        'class Lamp:\n    def switch(self) -> int:\n        """Switch."""\n    def get_reward(self): return 1\n'
    )
    env = load_env(EnvSettings(tools=f"{tmp_path}/lamp.py:Lamp", reward="environment"))
    [[episode]] = rollout([PROBLEM], env, Script(["ok"]), RENDERER, Limits(999, 9999), seeds=["s"])
    assert (episode.reward.value, episode.reward.correct, episode.reward.valid) == (1, None, True)
