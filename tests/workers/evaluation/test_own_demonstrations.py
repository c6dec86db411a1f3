"""SFT rows from a miniature's own replies."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
from pydantic import ValidationError

from workers import own_demonstrations, sft
from workers.data.problem import read_split
from workers.sampling.choice import SamplerChoice
from workers.sampling.transformers_sampler import TransformersSampler
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result, write_jsonl, write_result

REWARDS = """
from workers.envs.env import Env, Reward

def half_for_a(reply):
    return 0.5 * (reply == "a")

def tagged(reply, answer):
    return 1.0 if reply == f"<a>{answer}</a>" else -1.0

def wrong_letter(reply, answer):
    return float(reply != answer)

def broken(reply):
    raise OSError("no judge")

class Twice(Env):
    def start(self, problem):
        return [{"role": "user", "content": "say a", "secret": 1}]

    def step(self, problem, conversation):
        return [{"role": "user", "content": "say b"}] if len(conversation) == 2 else Reward(1.0)
"""


@pytest.fixture(scope="module")
def guesser(miniature, echo_sft, tmp_path_factory):
    """A model that replies with a letter and stops, and is right about half of the time."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tmp_path_factory.mktemp("guesser")
    base = AutoModelForCausalLM.from_pretrained(miniature())
    PeftModel.from_pretrained(base, echo_sft / "adapter").merge_and_unload().save_pretrained(folder)
    AutoTokenizer.from_pretrained(miniature()).save_pretrained(folder)
    return folder


@pytest.fixture
def sample(guesser, echo_corpus, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)

    def run(name="own", reward=None, **settings):
        env = {"reward": f"{tmp_path}/rewards.py:{reward}" if reward else "exact"}
        given = {
            "model": guesser,
            "corpus": echo_corpus,
            "device": "cpu",
            "env": env,
            "max_tokens": 4,
            "temperature": 1,
        }
        own_demonstrations.run(own_demonstrations.Settings(output_dir=tmp_path / name, **given | settings))
        return tmp_path / name

    return run


@pytest.fixture
def prompts_only(echo_corpus, tmp_path):
    write_jsonl(tmp_path / "corpus/sft.jsonl", [])
    bare = [replace(problem, answer=None, demonstration=[]) for problem in read_split(echo_corpus, "rl")]
    write_jsonl(tmp_path / "corpus/rl.jsonl", map(vars, bare))
    return tmp_path / "corpus"


def test_the_right_replies_and_no_others_become_rows_once_each_and_are_counted(sample, guesser, tmp_path, capsys):
    folder = sample()
    result, rows, replies = read_result(folder), read_split(folder, "sft"), list(read_jsonl(folder / "samples.jsonl"))
    right = [reply for reply in replies if reply["reply"] == reply["answer"] and not reply["truncated"]]
    assert 0 < len(rows) < len(right) < len(replies) == 48
    assert [row.id for row in rows] == list(dict.fromkeys(reply["id"] for reply in right))
    assert all(row.demonstration == [{"role": "assistant", "content": row.answer}] for row in rows)
    assert [result[name] for name in ("problems", "right", "rows", "placeholders")] == [12, len(right), len(rows), 0]
    assert result["right"] + sum(result["rejected"].values()) == 48
    assert f"Kept {len(rows)} of the starting model's replies" in capsys.readouterr().out
    sft.run(sft.Settings(model=guesser, corpus=folder, output_dir=tmp_path / "sft", device="cpu"))
    assert read_result(tmp_path / "sft")["rows"] == len(rows)


def test_a_right_reply_that_was_cut_off_is_no_row_and_only_a_dry_run_goes_on_without_rows(sample, echo_corpus):
    with pytest.raises(StageError, match=r"48 were cut off\. Raise own_demonstrations\.max_tokens"):
        sample(max_tokens=1)
    folder = sample(token_cap=1, problem_cap=5, dry_run=True)
    result = read_result(folder)
    assert any(reply["correct"] for reply in read_jsonl(folder / "samples.jsonl"))
    assert (result["rows"], result["placeholders"]) == (0, 5)
    assert "5 placeholder rows" in result["highlights"][1]
    assert read_split(folder, "sft") == read_split(echo_corpus, "sft")[:5]


def test_without_answers_or_a_verdict_the_reward_decides(sample, prompts_only):
    with pytest.raises(StageError, match=r"min_reward \(the best reply earned 0.5\)"):
        sample(reward="half_for_a", corpus=prompts_only)
    rows = read_split(sample(reward="half_for_a", corpus=prompts_only, min_reward=0.5), "sft")
    assert {row.demonstration[0]["content"] for row in rows} == {"a"}
    assert read_result(sample(reward="half_for_a", corpus=prompts_only, dry_run=True))["placeholders"] == 12


def test_where_the_reward_and_the_check_disagree_no_row_is_kept_and_the_setting_is_named(sample):
    with pytest.raises(StageError, match="earned too little"):
        sample(reward="tagged")
    with pytest.raises(StageError, match="earned enough but failed the task's check"):
        sample("other", reward="wrong_letter")


def test_a_disjoint_corpus_lends_none_of_rls_rows(sample, prompts_only):
    write_result(prompts_only, {"disjoint": True})
    with pytest.raises(StageError, match="no problems for SFT"):
        sample(corpus=prompts_only)


def test_an_episode_of_several_turns_is_kept_as_its_environment_played_it(sample, prompts_only):
    folder = sample(reward="Twice", corpus=prompts_only, problems=3, samples=16, rows_per_problem=2)
    rows = read_split(folder, "sft")
    assert [row.id for row in rows] == ["p11", "p11", "p10", "p10", "p9", "p9"]
    assert rows[0].messages == [{"role": "user", "content": "say a"}]
    assert [turn["role"] for turn in rows[0].demonstration] == ["assistant", "user", "assistant"]


def test_a_reward_that_fails_is_named_and_asked_again(sample, tmp_path):
    with pytest.raises(StageError, match=r"Mend the reward .*no judge"):
        sample(reward="broken")
    assert not list((tmp_path / "own").glob(".journal-*"))


def test_a_killed_stage_samples_only_what_it_lacks(sample, monkeypatch):
    whole, asked, real = read_split(sample("whole"), "sft"), [], TransformersSampler.sample

    def dying_once(self, requests, temperature):
        asked.append(len(requests))
        return 1 / 0 if len(asked) == 3 else real(self, requests, temperature)

    monkeypatch.setattr(TransformersSampler, "sample", dying_once)
    with pytest.raises(ZeroDivisionError):
        sample(sample_batch_size=16)
    assert read_split(sample(sample_batch_size=16), "sft") == whole
    assert asked == [16] * 4


def test_vllm_is_handed_all_episodes_whatever_the_batch_size(sample, monkeypatch):
    asked, real = [], TransformersSampler.sample
    monkeypatch.setattr("workers.sampling.choice.sampler_name", lambda *_: "vllm")
    monkeypatch.setattr(SamplerChoice, "_open_vllm", lambda self, *_: nullcontext(TransformersSampler(self._policy)))
    monkeypatch.setattr(TransformersSampler, "sample", lambda self, r, t: asked.append(len(r)) or real(self, r, t))
    sample(samples=100, sample_batch_size=64, max_tokens=2)
    assert asked == [1000, 200]


@pytest.mark.parametrize(
    ("env", "words"), [({}, "needs a reward"), ({"reward": "exact", "router": {"stand_ins": True}}, "the router")]
)
def test_a_task_that_it_cannot_serve_is_refused(sample, env, words):
    with pytest.raises(ValidationError, match=f"{words}.*sft.demonstrations=given"):
        sample(env=env)
