"""Rejection fine-tuning, annealing and early stopping."""

import json
import random

import pytest

from workers.data.problem import Problem
from workers.envs.env import Reward
from workers.methods.rft import imitation_weights
from workers.methods.rl.stopping import plateau_reason
from workers.sampling.episode import Episode
from workers.stage.files import read_result
from workers.training.plateau import Plateau


def episode(text, value, correct, diversity=None, stop_reason="stop", valid=True):
    tokens, reward = [0, *text.encode()], Reward(value, correct, valid, diversity=diversity)
    own = list(range(1, len(tokens)))
    return Episode(Problem("p", []), [], tokens, random.Random(), own, reward=reward, stop_reason=stop_reason)


ROUTED = [
    episode("one worker", 6, True, 1 / 3),
    episode("two workers", 11, True, 2 / 3),
    episode("two workers", 11, True, 2 / 3),
    episode("nearly right", 5, False, 1 / 3),
    episode("a little right", 0.5, False, 1),
    episode("wrong", -20, False, 1),
    episode("cut off", 9, False, 1, "max_turns"),
    episode("right, with an action that is none", 2, True, 1, valid=False),
    episode("unscored", None, True),
]


@pytest.mark.parametrize(
    ("changes", "weights"),
    [
        ({}, {0: 1, 1: 3}),
        ({"rft_accept_exact_only": False}, {0: 1, 1: 3, 3: 1}),
        ({"rft_keep_best": 1}, {1: 3}),
        ({"rft_diversity_boost": 2, "rft_diversity_threshold": 0.3}, {0: 2, 1: 2}),
        ({"rft_diversity_threshold": 0.7}, {0: 1, 1: 1}),
    ],
)
def test_which_episodes_are_imitated_and_how_strongly(rl_settings, changes, weights):
    found = imitation_weights(ROUTED, [True] * len(ROUTED), rl_settings(**changes))
    assert found == [weights.get(at) for at in range(len(ROUTED))]


def test_in_a_single_turn_task_a_reply_unlike_the_others_is_the_diverse_one(rl_settings):
    group = [episode(text, 1, True) for text in ("add them up: 42", "add them up, 42", "six sevens", "filtered")]
    assert imitation_weights(group, [True, True, True, False], rl_settings()) == [1, 1, 3, None]
    assert imitation_weights(group[:1], [True], rl_settings()) == [1]


def test_rft_raises_the_reward_of_a_single_turn_task(train):
    rows = train(method="rft", rft_force_diverse_rollouts=False, max_steps=30, batch_size=48, learning_rate=3e-3)
    rewards = [row["reward/all/mean"] for row in rows]
    assert sum(rewards[:3]) / 3 < sum(rewards[-3:]) / 3 - 0.2
    assert all(0 < row["rft/accepted"] <= row["accuracy/all"] and row["loss"] > 0 for row in rows)


def test_a_step_that_accepts_nothing_changes_nothing(train, reward):
    rows = train(method="rft", env=reward("Constant") | {"check": "reward"}, max_steps=2)
    assert [(row["rft/accepted"], row["grad_norm"]) for row in rows] == [(0, 0)] * 2


def test_the_loss_of_grpo_follows_the_annealed_temperature(train):
    rows = train(temp_start=2, temp_end=0.8, kl_weight=0.1, max_steps=3)
    assert [row["temperature"] for row in rows] == pytest.approx([2, 1.4, 0.8])
    assert max(abs(rows[0]["kl"]), *(row["logprob_mismatch"] for row in rows)) < 1e-4


@pytest.mark.parametrize(
    ("rewards", "changes", "stop", "best"),
    [
        ([1, 3, 2, 3, 0], {}, 4, "3.000 at batch 2"),
        ([1, 3, None, 2, 3], {}, 5, "3.000 at batch 2"),
        ([1, 1.3, 1.4, 9], {"plateau_min_delta": 0.5}, 3, "1.400 at batch 3"),
        ([9, 1, 6, 7, 8, 2, 2], {"plateau_window": 2}, 7, "7.500 at batch 5"),
    ],
)
def test_a_plateau_names_the_best_reward_and_its_batch(rl_settings, rewards, changes, stop, best):
    settings, plateau = rl_settings(plateau_patience=2, **changes), Plateau()
    for step, reward in enumerate(rewards[:stop], 1):
        assert plateau_reason(plateau, settings) is None
        plateau = plateau.after(step, reward, settings.plateau_min_delta, settings.plateau_window)
    reason = plateau_reason(plateau, settings)
    assert reason == f"REWARD PLATEAU: No improvement for 2 batches. Best mean reward {best}."


def test_a_plateau_ends_the_stage_well_across_a_resume_and_only_if_asked(train, reward, tmp_path):
    stopping = reward("Stopping", at=1, once=str(tmp_path / "stopped"))
    evaluation = {"interval": 2, "eval_base_model": False, "environments": {"held": {"args": stopping}}}
    settings = {"env": reward("Constant"), "max_steps": 8, "eval": evaluation}
    with pytest.raises(SystemExit, match="143"):
        train(plateau_patience=2, **settings)
    rows = train(plateau_patience=2, **settings)
    assert [row["eval/held/policy_version"] for row in rows] == [None, 2, 3]
    result, report = read_result(tmp_path / "rl"), json.loads((tmp_path / "rl/report.json").read_text())
    assert [result[key] for key in ("steps", "kept_step", "stopped_early")] == [3, 3, True]
    assert result["stop_reason"] == report["stop_reason"]
    assert result["stop_reason"].endswith("0.500 at batch 1.")
    assert "cost_usd" not in result
    assert len(train("patient", **settings)) == 8
