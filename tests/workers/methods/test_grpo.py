"""What RL trains on and reports, through the stage itself."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from tests.workers.methods.episodes import column, repeatable, weights
from workers import sft
from workers.methods.rl import actor
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result, write_jsonl
from workers.training import micro_batching


def test_unscored_episodes_are_counted_and_left_out(train, reward):
    env = reward("InTurn", values=[1, None, 1, 1, 0, None, None, None, None])
    (row,) = train(env=env, max_steps=1, batch_size=9, rollouts_per_example=3)
    expected = {
        "progress/samples": 9,
        "progress/unscored": 5,
        "reward/all/mean": 0.75,
        "reward/all/min": 0.5,
        "solve_all/all": 0.5,
        "solve_none/all": 0,
        "effective_batch_size/all": 0.5,
        "filters/all/zero_advantage": 0.5,
        "filters/all/is_filtered": 7 / 9,
        "metrics/all/half": 0.375,
    }
    assert {name: row[name] for name in expected} == expected


@pytest.mark.parametrize("level", [0, 1])
def test_a_reward_that_never_scores_fails_the_stage_but_a_lapse_does_not(train, reward, level):
    rows = train("lapse", env=reward("InTurn", values=[1] + [None] * 99), max_async_level=level)
    assert column(rows, "reward/all/mean") == [1, None, None, None]
    with pytest.raises(StageError, match="the judge is down"):
        train(env=reward("InTurn", values=[None]), max_async_level=level)


def test_prompts_with_no_room_for_a_reply_are_counted(train, tmp_path):
    train(max_length=27, max_tokens=2, max_steps=1)
    assert [read_result(tmp_path / "rl")[key] for key in ("rows", "rows_too_long")] == [8, 4]
    with pytest.raises(StageError, match=r"Raise rl\.max_length"):
        train("short", max_length=10)


def test_environments_are_mixed_by_weight_and_each_is_scored_in_its_own_way(train, reward):
    environments = {"one": {"weight": 7, "args": reward("InTurn", values=[1])}, "half": {"args": reward("Constant")}}
    rows = train(environments=environments)
    assert sorted(column(rows, "batch/half")) == [0, 0, 0.25, 0.25]
    for row in rows:
        assert (row["reward/one/mean"], row["reward/half/mean"]) == (1, 0.5 if row["batch/half"] else None)
        assert row["reward/all/mean"] == 1 - row["batch/half"] / 2


def test_an_environment_takes_the_problems_of_its_split_that_match(train, echo_corpus, tmp_path):
    corpus = shutil.copytree(echo_corpus, tmp_path / "corpus")
    rows = [
        {"id": kind, "messages": [{"role": "user", "content": "a z z"}], "answer": "a", "info": {"kind": kind}}
        for kind in "xy"
    ]
    rows.append(next(read_jsonl(corpus / "test.jsonl")) | {"id": "leaked", "info": {"kind": "y"}})
    write_jsonl(corpus / "extra.jsonl", rows)
    train(corpus=corpus, max_steps=1, environments={"only": {"split": "extra", "where": {"kind": "y"}}})
    text = (tmp_path / "rl/rollouts/step-000001.txt").read_text()
    assert text.count("=== only, problem y") == text.count("===") > 0
    for options, message in (
        ({"split": "extra", "where": {"sort": 1}}, "columns are: kind"),
        ({"split": "x"}, "extra"),
    ):
        with pytest.raises(StageError, match=message):
            train("bad", corpus=corpus, environments={"only": options})


def test_the_buffer_skips_what_is_always_or_never_solved_and_tries_it_again_later(train, reward):
    buffer = {"easy_threshold": 1, "hard_threshold": 0, "skip_epochs": 2}
    rows = train(env=reward("ByProblem"), buffer=buffer, max_steps=8, max_tokens=1)
    signal = column(rows, "effective_batch_size/all")
    assert (sum(signal[:3]), signal[3:5]) == (1, [1, 1])
    assert min(signal[5:]) < 1
    assert sum(column(rows, "progress/skipped_problems")) == 16


def test_oversampling_fills_the_batch_with_groups_that_teach(train, reward):
    rows = train(env=reward("ByProblem"), oversampling_factor=3, max_steps=2, max_tokens=1)
    for row in rows:
        assert (row["progress/samples"], row["effective_batch_size/all"]) == (16, 1)
        assert (row["pre_filters/all/dropped_rate"], row["progress/stale"]) == (8 / 12, 0)


def test_oversampling_starves_no_environment(train, reward):
    environments = {"common": {"weight": 7}, "rare": {"weight": 1}}
    rows = train(env=reward("InTurn", values=[0, 1]), environments=environments, oversampling_factor=2, max_steps=8)
    assert any(column(rows, "batch/rare"))


@pytest.mark.parametrize("level", [0, 2])
def test_episodes_that_grow_stale_are_dropped_and_counted(train, reward, level):
    rows = train(env=reward("InTurn", values=[0, 1]), oversampling_factor=2, max_async_level=level, max_steps=6)
    assert all(0 <= row["step"] - 1 - row["policy_version/all/min"] <= level for row in rows)
    if level:
        assert column(rows, "progress/stale")[0] == 0 < sum(column(rows, "progress/stale"))
    else:
        assert column(rows, "progress/stale") == [16] * 6


def test_no_more_episodes_are_in_play_than_allowed_and_the_result_is_the_same(train, reward):
    assert train("count", env=reward("BySize"), max_inflight_rollouts=9, max_steps=1)[0]["reward/all/max"] == 8
    capped, free = train("capped", max_inflight_rollouts=4, max_steps=2), train("free", max_steps=2)
    assert column(capped, "grad_norm") == pytest.approx(column(free, "grad_norm"), rel=1e-3)


def test_asynchronous_sampling_runs_ahead_with_old_weights_and_the_reward_rises(train, monkeypatch):
    submit = actor.Actor.submit

    def ahead_of_the_trainer(self, work):
        future = submit(self, work)
        future.exception()
        return future

    monkeypatch.setattr(actor.Actor, "submit", ahead_of_the_trainer)
    rows = train(max_async_level=1, max_steps=30, batch_size=64, rollouts_per_example=8, learning_rate=2e-3)
    assert column(rows, "policy_version/all/max") == [0, *range(29)]
    assert column(rows, "async_level") == [0] + [1] * 29
    # The first step is on-policy. Later ones are corrected by a ratio that is not 1.
    assert rows[0]["logprob_mismatch"] < 1e-4 < 1e-3 < rows[1]["logprob_mismatch"]
    rewards = column(rows, "reward/all/mean")
    assert sum(rewards[:3]) / 3 < sum(rewards[-3:]) / 3 - 0.2


def test_an_asynchronous_run_stops_and_resumes_on_the_same_problems(train, reward, tmp_path, capsys):
    env = reward("Stopping", at=60, once=str(tmp_path / "stopped"))
    settings = {"env": env, "max_async_level": 1, "max_steps": 6}
    with pytest.raises(SystemExit, match="143"):
        train(**settings)
    resumed, unbroken = train(**settings), train("unbroken", **settings)
    assert "Resuming after step" in capsys.readouterr().out
    assert column(resumed, "step") == [1, 2, 3, 4, 5, 6]
    assert column(resumed, "progress/prefill_tokens") == column(unbroken, "progress/prefill_tokens")
    assert len(set(column(resumed, "run_id"))) == 1
    assert set(column(resumed, "async_level")) <= {0, 1}


def test_a_stop_during_an_evaluation_loses_neither_the_step_nor_the_evaluation(train, reward, tmp_path, capsys):
    stopping = reward("Stopping", at=6, once=str(tmp_path / "stopped"))
    settings = {
        "eval": {"interval": 2, "environments": {"held": {"args": stopping}}},
        "validation": {"interval": 1, "sampling": {"temperature": 1}, "rollouts_per_example": 4},
        "keep": "best",
        "kl_weight": 0.1,
        "oversampling_factor": 1.5,
        "buffer": {"easy_threshold": 1, "hard_threshold": 0},
        "environments": {"a": {"weight": 2}, "b": {}},
    }
    with pytest.raises(SystemExit, match="143"):
        train(**settings)
    assert json.loads((tmp_path / "rl/run.json").read_text())["run"]["status"] == "STOPPED"
    resumed, unbroken = train(**settings), train("unbroken", **settings)
    assert "Resuming after step 2" in capsys.readouterr().out
    assert column(resumed, "eval/held/policy_version") == [0, None, 2, None, 4]
    assert repeatable(resumed) == repeatable(unbroken)
    assert torch.equal(weights(tmp_path / "rl"), weights(tmp_path / "unbroken"))


def test_each_evaluation_has_its_own_interval_problems_and_sampling(train, miniature, reward, tmp_path):
    model = shutil.copytree(miniature(), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template += "{% if enable_thinking %}{{ 'thinking ' * 20 }}{% endif %}"
    tokenizer.save_pretrained(model)
    environments = {
        "plain": {"args": reward("BySize")},
        "own": {"args": reward("BySize"), "interval": 3, "num_examples": 2, "rollouts_per_example": 5},
        "brief": {"sampling": {"max_tokens": 1}},
        "thinking": {"sampling": {"chat_template_kwargs": {"enable_thinking": True}}},
    }
    evaluation = {"interval": 2, "num_examples": 3, "eval_base_model": False, "environments": environments}
    rows = train(model=model, eval=evaluation, max_length=100)
    assert column(rows, "eval/plain/avg@1") == [None, 3, None, 3]
    assert column(rows, "eval/own/avg@5") == [None, None, 10, 10]
    assert rows[-1]["eval/brief/completion_len/max"] == 1 < rows[-1]["eval/plain/completion_len/max"]
    # Thinking makes the prompt too long to be played.
    assert (rows[-1]["eval/thinking/cancelled_count"], rows[-1]["eval/plain/cancelled_count"]) == (3, 0)
    assert column(rows, "loss") == column(train("alone", model=model, max_length=100), "loss")


def test_the_best_adapter_by_validation_can_be_the_one_that_is_kept(train, reward, tmp_path):
    # The task's reward serves validation alone, and is highest at its second use.
    settings = {
        "env": reward("InTurn", values=[0.1, 0.9, 0.5]),
        "environments": {"train": {"args": {"reward": "exact"}}},
        "validation": {"interval": 2, "num_examples": 1},
    }
    assert column(train("best", keep="best", **settings), "val/avg@1") == [0.1, None, 0.9, None, 0.5]
    train("last", **settings)
    train("two", max_steps=2)
    assert [read_result(tmp_path / name)["kept_step"] for name in ("best", "last")] == [2, 4]
    assert read_result(tmp_path / "last")["best_validation_reward"] == 0.9
    assert torch.equal(weights(tmp_path / "best"), weights(tmp_path / "two"))
    assert not torch.equal(weights(tmp_path / "best"), weights(tmp_path / "last"))


def test_where_rl_only_harms_the_best_adapter_is_the_one_that_it_started_from(train, reward, echo_sft, tmp_path):
    falling = {"env": reward("InTurn", values=[0.9, 0.5, 0.9]), "validation": {"interval": 2, "num_examples": 1}}
    rows = train("best", keep="best", environments={"train": {"args": {"reward": "exact"}}}, **falling)
    assert any(row.get("grad_norm") for row in rows)
    assert read_result(tmp_path / "best")["kept_step"] == 0
    assert torch.equal(weights(tmp_path / "best"), weights(echo_sft))


def test_a_teacher_alone_draws_the_policy_towards_itself(train, miniature, reward, tmp_path):
    # The base model is the teacher, from which SFT has moved the policy far away.
    rows = train(teacher=miniature(), reward_weight=0, env=reward("Constant"), max_steps=12, learning_rate=1e-2)
    assert rows[-1]["teacher_kl"] < 0.6 * rows[0]["teacher_kl"]
    assert rows[0]["time/teacher_logprobs"] > 0

    stranger = shutil.copytree(miniature(), tmp_path / "stranger")
    text = (stranger / "tokenizer.json").read_text()
    (stranger / "tokenizer.json").write_text(text.replace('"!": 0', '"!": 2').replace('"#": 2', '"#": 0'))
    with pytest.raises(StageError, match="another vocabulary"):
        train("refused", teacher=stranger)


@pytest.mark.parametrize("variant", ["llama", "qwen3_5"])
def test_second_adapters_work_beside_gradient_checkpointing(
    train, miniature, echo_corpus, variant, monkeypatch, tmp_path
):
    monkeypatch.setattr(micro_batching, "LARGE_FOR_A_CPU", 0)
    folders = {"model": miniature(variant), "corpus": echo_corpus}
    sft.run(sft.Settings(**folders, output_dir=tmp_path / "sft", device="cpu", epochs=0))
    settings = {"teacher": miniature("qwen2"), "kl_weight": 0.1, "max_async_level": 1, "max_steps": 3, "batch_size": 4}
    rows = train(**folders, adapter=tmp_path / "sft", **settings)
    assert max(rows[0]["logprob_mismatch"], abs(rows[0]["kl"])) < 1e-4 < abs(rows[2]["kl"])
    assert min(column(rows, "grad_norm")) > 0
