"""A run that goes on from a shorter one's folder, beside one that was trained straight through."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from workers import rl, sft
from workers.stage.files import read_jsonl, read_result
from workers.training.learner import Learner

pytestmark = pytest.mark.slow

WSD = {"schedule": "wsd", "decay_ratio": 0.4, "min_learning_rate": 1e-4, "warmup_steps": 2}
SAMPLED = {"sampling": {"temperature": 1}, "rollouts_per_example": 4}
# Rewards that depend on the step alone, since a reward's own state is in no checkpoint.
REWARDS = """
import random
from workers.envs.env import Env, Reward

def drawn_after(step):
    return random.Random(hash((0, step, 1)) % 2**32).random()

class BestAtStep3(Env):
    def step_all(self, turns):
        return [Reward(float(random.random() == drawn_after(3)))] * len(turns)

    def step(self, problem, conversation):
        raise NotImplementedError

class FlatInStep1(BestAtStep3):
    def step_all(self, turns):
        first = random.Random(hash((0, 1)) % 2**32).getstate() == random.getstate()
        return [Reward(0.5 if first else at % 2) for at in range(len(turns))]
"""


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return lambda name: {"reward": f"{tmp_path}/rewards.py:{name}"}


@pytest.fixture
def updates(monkeypatch):
    made, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda learner, rate: made.append(rate) or step(learner, rate))
    return made


@pytest.fixture
def grow(train, tmp_path, updates):
    """Runs in a copy of a finished folder, as the orchestrator does."""

    def run(stage, shorter, name="grown", **settings):
        shutil.copytree(shorter, tmp_path / name)
        updates.clear()
        return train(stage, name, **settings)

    return run


def rows(folder):
    varying = ("time", "timing/", "run_id", "peak_memory")
    logged = read_jsonl(folder / "metrics.jsonl")
    return [{key: None if key.startswith(varying) else value for key, value in row.items()} for row in logged]


def contents(folder):
    """All that is the same in two runs with equal settings."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    files |= {name: None for name in files if name.startswith("checkpoints/")} | {"metrics.jsonl": rows(folder)}
    if "run.json" in files:
        run = json.loads(files["run.json"])["run"]
        assert {row["run_id"] for row in read_jsonl(folder / "metrics.jsonl")} == {run["id"]}
        files["run.json"] = {k: v for k, v in run.items() if k not in ("id", "name") and not k.endswith("_at")}
    return files


def checkpoints(folder):
    return sorted(int(path.stem.removeprefix("step-")) for path in folder.glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("stage", "settings", "name", "values", "trained"),
    [
        (sft, {}, "epochs", (0, 0.7, 2.5), 4),
        (sft, {}, "epochs", (1, 1.01), 0),
        (sft, {"step_cap": 3}, "max_steps", (4, 9), 0),
        (sft, WSD, "max_steps", (1, 5, 6, 10), 7),
        (sft, {"validation": {"interval": 3}, "keep": "best", "learning_rate": 0.1}, "max_steps", (2, 3, 8), 5),
        (rl, {"validation": {"interval": 2} | SAMPLED, "keep": "best", "kl_weight": 0.1}, "max_steps", (3, 5), 2),
        (rl, WSD | {"eval": {"interval": 2, "environments": {"held": {}}}}, "max_steps", (5, 7), 4),
        (rl, {"oversampling_factor": 1.5, "buffer": {"easy_threshold": 1, "hard_threshold": 0}}, "epochs", (1.2, 3), 3),
        (rl, {"method": "rft", "step_cap": 3, "validation": {"interval": 2}}, "max_steps", (3, 9), 0),
    ],
)
def test_a_grown_run_is_the_straight_run_and_trains_only_the_rest(
    train, grow, updates, stage, settings, name, values, trained
):
    folder = train(stage, "shortest", **settings, **{name: values[0]})
    for value in values[1:]:
        folder = grow(stage, folder, f"grown-{value}", **settings, **{name: value})
    assert len(updates) == trained
    straight = train(stage, "straight", **settings, **{name: values[-1]})
    assert contents(folder) == contents(straight)
    assert checkpoints(folder)[-1] == read_result(folder)["steps"]
    assert len(checkpoints(folder)) == (2 if settings.get("schedule") == "wsd" else 1)


def test_the_validation_at_the_shorter_runs_end_is_not_the_longer_runs_best(train, grow, reward):
    settings = {"env": reward("BestAtStep3"), "environments": {"train": {"args": {"reward": "exact"}}}}
    settings |= {"validation": {"interval": 2, "num_examples": 1}, "keep": "best"}
    shorter = train(rl, "shorter", max_steps=3, **settings)
    grown = grow(rl, shorter, max_steps=4, **settings)
    assert [read_result(folder)["kept_step"] for folder in (shorter, grown)] == [3, 0]
    assert contents(grown) == contents(train(rl, "straight", max_steps=4, **settings))


def test_an_alert_that_only_a_very_short_run_gives_is_not_inherited(train, grow, reward):
    shorter = train(rl, "shorter", max_steps=1, env=reward("FlatInStep1"), batch_size=8)
    assert "paid every episode the same" in json.dumps(read_result(shorter))
    grown = grow(rl, shorter, max_steps=3, env=reward("FlatInStep1"), batch_size=8)
    assert "paid every episode the same" not in json.dumps(read_result(grown))


@pytest.mark.parametrize("length", [2, 3, 5])
@pytest.mark.parametrize(
    ("stage", "settings"),
    [(sft, {"validation": {"interval": 3}, "plateau_patience": 1}), (rl, {"validation": {"interval": 9}})],
)
def test_a_plateau_ends_a_grown_run_where_it_ends_the_straight_one(train, grow, stage, settings, length):
    settings = {"plateau_patience": 2, "plateau_min_delta": 100} | settings
    grown = grow(stage, train(stage, "shorter", max_steps=length, **settings), max_steps=8, **settings)
    assert [read_result(grown)[key] for key in ("steps", "stopped_early")] == [3, True]
    assert contents(grown) == contents(train(stage, "straight", max_steps=8, **settings))


@pytest.mark.parametrize(
    ("stage", "settings", "freed", "why"),
    [
        (sft, {}, True, "no checkpoint"),
        (sft, {"schedule": "linear"}, False, "sft.schedule=linear"),
        (rl, {"temp_start": 1.5}, False, "rl.temp_start"),
    ],
)
def test_a_copy_that_cannot_be_used_is_trained_afresh_and_says_so(train, grow, capsys, stage, settings, freed, why):
    shorter = train(stage, "shorter", max_steps=2, **settings)
    if freed:
        shutil.rmtree(shorter / "checkpoints")
    grown, straight = grow(stage, shorter, max_steps=3, **settings), train(stage, "straight", max_steps=3, **settings)
    assert any("Training afresh" in line and why in line for line in capsys.readouterr().out.splitlines())
    assert read_result(grown) == read_result(straight) | {"started_afresh": True}
    assert contents(grown) | {"result.json": None} == contents(straight) | {"result.json": None}
    if freed:
        assert "started_afresh" not in read_result(grow(stage, grown, "again", max_steps=4))


@pytest.mark.parametrize(
    "changes", [{"max_steps": 2}, {"max_steps": 4, "seed": 1}, {"max_steps": 3, "warmup_steps": 2}]
)
def test_a_longer_or_different_finished_run_is_replaced(train, grow, changes):
    replaced = grow(sft, train(sft, "other", max_steps=3), **changes)
    assert contents(replaced) == contents(train(sft, "straight", **changes))


@pytest.mark.parametrize(
    ("stage", "settings", "freed"),
    [
        (sft, WSD | {"validation": {"interval": 2}, "keep": "best"}, False),
        (sft, {}, True),
        (rl, {"validation": {"interval": 2, "num_examples": 2}, "keep": "best", "batch_size": 8}, False),
    ],
)
def test_a_kill_at_any_change_to_the_folder_does_no_harm(train, tmp_path, monkeypatch, stage, settings, freed):
    grown, left = train(stage, "grown", max_steps=3, **settings), []
    if freed:
        shutil.rmtree(grown / "checkpoints")

    def copying_first(change):
        def changing(*args, **kwargs):
            state = {path: path.read_bytes() for path in grown.rglob("[!.]*") if path.is_file()}
            state |= dict.fromkeys(path for path in grown.glob(".*") if path.suffix != ".partial")
            state.pop(grown / "run.json", None)
            if state not in left:
                shutil.copytree(grown, tmp_path / f"killed-{len(left)}")
                left.append(state)
            return change(*args, **kwargs)

        return changing

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        train(stage, "grown", max_steps=5, **settings)
    assert len(left) > 10
    assert read_result(grown).get("started_afresh", False) == freed
    for number in range(len(left)):
        assert contents(train(stage, f"killed-{number}", max_steps=5, **settings)) == contents(grown), number


def test_two_ranks_validate_as_one_does_and_grow_to_their_straight_run(flags, train, tmp_path):
    settings = WSD | {"validation": {"interval": 2, "num_examples": 3}, "keep": "best"}

    def on_two_ranks(name, steps):
        argv = [sys.executable, "-m", "workers.sft"]
        for flag, value in (flags(sft, tmp_path / name) | settings | {"max_steps": steps, "gpus": 2}).items():
            argv += ["--" + flag.replace("_", "-"), json.dumps(value) if isinstance(value, dict) else str(value)]
        return subprocess.check_output(argv, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)

    on_two_ranks("straight", 7)
    on_two_ranks("grown", 5)
    assert "Resuming after step 3" in on_two_ranks("grown", 7)
    assert contents(tmp_path / "grown") == contents(tmp_path / "straight")
    one = train(sft, "one", max_steps=7, **settings)
    losses = [{r["step"]: r["val/loss"] for r in rows(folder) if r["val/loss"]} for folder in (one, tmp_path / "grown")]
    assert list(losses[0]) == [0, 2, 4, 6, 7]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
