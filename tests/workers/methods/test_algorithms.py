"""Resampling, several updates, imitation and the user's functions, through the stage itself."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.workers.methods.episodes import column, repeatable, weights, write_guide
from workers import sft
from workers.envs.registry import Resources
from workers.methods import grpo
from workers.methods.rl import actor
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result, write_jsonl
from workers.training.learner import Learner

EVERYTHING = {
    "loss": "gspo",
    "advantage": "leave_one_out",
    "filter": "rewards_differ",
    "importance_cap": 2,
    "batch_passes": 2,
    "minibatches": 2,
    "imitation_weight": 0.1,
    "teacher_context": "It is {answer}",
    "teacher_weight": 0.1,
    "kl_weight": 0.1,
}


@pytest.fixture
def updates(monkeypatch):
    """The terms of each update."""
    made, backward = [], Learner.backward
    monkeypatch.setattr(Learner, "backward", lambda self, *terms: made.append(terms) or backward(self, *terms))
    return made


@pytest.fixture
def sft_with(miniature, echo_corpus, tmp_path):
    def run(tuning):
        folders = {"model": miniature(), "corpus": echo_corpus, "output_dir": tmp_path / "sft"}
        rate = 2e-3 if tuning == "full" else 1e-2
        sft.run(sft.Settings(**folders, tuning=tuning, device="cpu", epochs=4, batch_size=12, learning_rate=rate))
        return tmp_path / "sft"

    return run


@pytest.mark.parametrize("level", [0, 1])
def test_resampling_fills_the_batch_with_groups_whose_rewards_differ(train, reward, tmp_path, level):
    rows = train(env=reward("ByProblem"), filter="rewards_differ", max_steps=3, max_tokens=1, max_async_level=level)
    for row in rows:
        assert (row["progress/samples"], row["effective_batch_size/all"], row["pre_filters/all/filled"]) == (16, 1, 1)
        assert row["progress/sampled_problems"] > 4
        assert row["pre_filters/all/rounds"] > 1
    assert "highlights" not in read_result(tmp_path / "rl")


@pytest.mark.parametrize("method", ["grpo", "rft"])
def test_resampling_is_bounded_and_a_rejected_group_is_never_trained_on(train, own, echo_sft, tmp_path, method):
    rows = train(filter=own("lambda g: False"), max_sampling_rounds=3, max_steps=2, method=method)
    for row in rows:
        assert [row[f"pre_filters/all/{name}"] for name in ("rounds", "filled", "dropped_rate")] == [3, 0, 1]
        assert (row["progress/sampled_problems"], row["filters/all/is_filtered"]) == (12, 1)
    assert any(0 < reward < 1 for reward in column(rows, "reward/all/mean"))
    assert torch.equal(weights(tmp_path / "rl"), weights(echo_sft))
    assert "In 2 of 2 steps, too few groups passed" in read_result(tmp_path / "rl")["highlights"][0]


def test_resampling_ends_when_the_money_does(train, own, monkeypatch, tmp_path):
    rounds, generate = [], actor.Actor.generate
    monkeypatch.setattr(actor.Actor, "generate", lambda *args: rounds.append(1) or generate(*args))
    monkeypatch.setattr(Resources, "cost_usd", lambda _: len(rounds))
    monkeypatch.setattr(Resources, "exhausted", lambda self: self.cost_usd() >= 2)
    monkeypatch.setattr(Resources, "stop_reason", lambda _, step: f"COST LIMIT after {step}")
    assert column(train(filter=own("lambda g: False"), max_steps=1), "pre_filters/all/rounds") == [2]
    assert read_result(tmp_path / "rl")["stop_reason"] == "COST LIMIT after 1"


def test_each_pass_deals_all_the_groups_into_minibatches_and_later_updates_are_clipped(train, reward, updates):
    [row] = train(env=reward("InTurn", values=[0, 1]), batch_passes=3, minibatches=2, max_steps=1, learning_rate=1e-2)
    dealt = [frozenset(map(id, term.samples)) for (term,) in updates]
    assert [len(samples) for samples in dealt] == [8] * 6
    assert dealt[0] | dealt[1] == dealt[2] | dealt[3] == dealt[4] | dealt[5]
    assert len(set(dealt)) > 2
    assert row["logprob_mismatch"] < 1e-4
    assert row["loss/clipped"] > 0


@pytest.mark.parametrize(("passes", "scorings"), [(1, 0), (2, 1)])
def test_the_importance_weight_costs_a_forward_pass_only_with_several_updates(train, monkeypatch, passes, scorings):
    calls, score = [], grpo.logprobs_by_sample
    monkeypatch.setattr(grpo, "logprobs_by_sample", lambda *args: calls.append(1) or score(*args))
    [capped] = train(importance_cap=2, batch_passes=passes, max_steps=1)
    assert len(calls) == scorings
    # This sampler agrees with the trainer, so the weight is 1.
    [plain] = train("plain", batch_passes=passes, max_steps=1)
    assert capped["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-3)
    assert plain["grad_norm"] > 0


def test_imitation_adds_a_multiple_of_sfts_loss(train, reward, miniature, echo_corpus, echo_sft, tmp_path):
    rows = train(env=reward("Constant"), imitation_weight=0.25, imitation_batch_size=12, temperature=2, max_steps=3)
    folders = {"model": miniature(), "corpus": echo_corpus, "output_dir": tmp_path / "sft", "init": str(echo_sft)}
    sft.run(sft.Settings(**folders, device="cpu", max_steps=1, batch_size=12))
    [expected] = read_jsonl(tmp_path / "sft/metrics.jsonl")
    found = [rows[0]["imitation_loss"], 4 * rows[0]["loss"], 4 * rows[0]["grad_norm"]]
    assert found == pytest.approx([expected["loss"], expected["loss"], expected["grad_norm"]], rel=1e-4)
    assert rows[-1]["imitation_loss"] < rows[0]["imitation_loss"]


def test_demonstrations_that_cannot_be_imitated_are_counted_or_refused(train, echo_corpus, tmp_path):
    train(imitation_weight=1, max_length=27, max_tokens=2, max_steps=1)
    assert read_result(tmp_path / "rl")["highlights"] == [
        "Imitation left out 4 of 12 demonstrations: longer than 27 tokens"
    ]
    bare = shutil.copytree(echo_corpus, tmp_path / "bare")
    write_jsonl(bare / "sft.jsonl", [row | {"demonstration": []} for row in read_jsonl(echo_corpus / "sft.jsonl")])
    with pytest.raises(StageError, match="no demonstrations"):
        train("refused", imitation_weight=1, demonstrations=bare)


def test_an_unused_setting_is_said_in_the_log_and_the_result(train, own, tmp_path, capsys):
    train(loss=own("lambda t, clip_low: -t.advantages * t.logprobs"), clip_low=0.1, clip_high=0.3, max_steps=1)
    [note] = read_result(tmp_path / "rl")["highlights"]
    assert note.startswith("rl.clip_high has no effect with rl.loss=")
    assert note in capsys.readouterr().out


def test_a_run_that_ignores_its_reward_or_learns_nothing_says_so(train, own, tmp_path):
    train(loss=own("lambda t: -t.logprobs"), kl_weight=0.5, max_steps=1)
    [note] = read_result(tmp_path / "rl")["highlights"]
    assert "never read tokens.advantages" in note

    rows = train("cut", max_tokens=1, mask_truncated=True, max_steps=2)
    assert 0 < rows[0]["reward/all/mean"] < 1
    [note] = read_result(tmp_path / "cut")["highlights"]
    assert note.startswith("No step had anything to learn from")


def test_the_reward_rises_with_the_guides_functions(train, tmp_path):
    write_guide(tmp_path)
    functions = {
        "loss": "my_loss.py:sapo",
        "advantage": "my_advantage.py:step_credit",
        "filter": "my_advantage.py:some_solved",
    }
    settings = {kind: f"{tmp_path}/{name}" for kind, name in functions.items()}
    settings |= {"env": {"reward": f"{tmp_path}/my_env.py:ThreeTries"}, "batch_size": 32, "rollouts_per_example": 8}
    rows = train(max_steps=14, minibatches=2, learning_rate=2e-3, **settings)
    rewards = column(rows, "pre_filters/all/reward")
    assert sum(rewards[:3]) / 3 < sum(rewards[-3:]) / 3 - 0.2
    assert rows[0]["num_turns/all/mean"] > 1.5
    assert all("loss/ratio" in row for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["lora", "full", "qlora"])
def test_with_everything_on_a_stopped_run_and_a_grown_one_are_the_straight_run(
    train, reward, sft_with, tmp_path, capsys, tuning
):
    env = reward("Stopping", at=70, once=str(tmp_path / "stopped"))
    settings = EVERYTHING | {"env": env, "adapter": sft_with(tuning), "learning_rate": 1e-4}
    with pytest.raises(SystemExit, match="143"):
        train(max_steps=4, **settings)
    train(max_steps=4, **settings)
    grown, straight = train(max_steps=5, **settings), train("straight", max_steps=5, **settings)
    assert capsys.readouterr().out.count("Resuming after step") == 2
    assert max(column(straight, "pre_filters/all/rounds")[:4]) > 1
    assert repeatable(grown) == repeatable(straight)
    assert torch.equal(weights(tmp_path / "rl"), weights(tmp_path / "straight"))
    assert not torch.equal(weights(tmp_path / "rl"), weights(tmp_path / "sft"))


def test_everything_works_while_sampling_runs_ahead(train):
    rows = train(max_async_level=1, max_steps=3, **EVERYTHING)
    assert column(rows, "teacher_coverage") == [1] * 3
    assert min(column(rows, "grad_norm")) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("tuning", "flags"), [("lora", []), ("full", ["--shard"])])
def test_two_ranks_give_the_update_of_one_process(train, rl_settings, sft_with, tmp_path, tuning, flags):
    write_guide(tmp_path)
    changes = EVERYTHING | {"adapter": sft_with(tuning), "max_steps": 2, "batch_size": 12, "learning_rate": 1e-4}
    changes |= {"loss": f"{tmp_path}/my_loss.py:sapo"} if flags else {}
    argv = [sys.executable, "-m", "workers.rl", "--gpus=2", *flags]
    for name, value in rl_settings("two", **changes).model_dump(mode="json", exclude_unset=True).items():
        argv.append(f"--{name.replace('_', '-')}={json.dumps(value) if isinstance(value, dict) else value}")
    subprocess.run(argv, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    one = train("one", **changes)
    assert max(column(one, "pre_filters/all/rounds")) > 1
    for row, expected in zip(repeatable(read_jsonl(tmp_path / "two/metrics.jsonl")), repeatable(one), strict=True):
        assert row == pytest.approx(expected, abs=1e-4, rel=1e-3)
    moved = (weights(tmp_path / "one") - weights(tmp_path / "sft")).norm()
    assert (weights(tmp_path / "two") - weights(tmp_path / "one")).norm() < 1e-2 * moved
