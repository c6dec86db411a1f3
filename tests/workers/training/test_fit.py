"""Stopping, resuming and data-parallel training, through the stages themselves."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.workers.training.on_nodes import on_nodes, outputs_of
from workers import rl, sft
from workers.stage.command import parse
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result
from workers.training.learner import Learner

# Runs a stage, and is killed while it writes its second checkpoint.
KILLED_IN_A_SAVE = """
import os, runpy, signal, sys, torch
def save(state, file, real=torch.save):
    if state["step"] == 4:
        file.write(b"half a checkpoint")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    real(state, file)
torch.save = save
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture
def argv(miniature, echo_corpus, echo_sft):
    """The flags of a six-step run."""

    def make(stage, folder, *more):
        words = ["--model", miniature(), "--corpus", echo_corpus, "--output-dir", folder, "--device", "cpu"]
        words += ["--learning-rate", "1e-3", "--schedule", "linear"]
        if stage is sft:
            words += ["--epochs", 2.5, "--batch-size", 5]
        else:
            words += ["--adapter", echo_sft, "--env", '{"reward": "exact"}', "--max-tokens", 3]
            words += ["--max-steps", 6, "--batch-size", 24]
        return [str(word) for word in (*words, *more)]

    return make


@pytest.fixture
def run(argv):
    return lambda stage, folder, *more: stage.run(parse(stage.Settings, argv(stage, folder, *more)))


@pytest.fixture
def stop_at_step_4(run, monkeypatch):
    """Run until SIGTERM arrives in the middle of the fourth step."""

    def stop(stage, folder, *more):
        calls, backward = [], Learner.backward

        def signalling(*args):
            calls.append(backward(*args))
            if len(calls) == 4:
                signal.raise_signal(signal.SIGTERM)
            return calls[-1]

        with monkeypatch.context() as patch:
            patch.setattr(Learner, "backward", signalling)
            with pytest.raises(SystemExit, match="143"):
                run(stage, folder, *more)

    return stop


def weights(folder):
    return torch.cat([w.flatten() for _, w in sorted(load_file(folder / "adapter/adapter_model.safetensors").items())])


def metrics(folder):
    varying = ("time", "timing/", "run_id", "peak_memory")
    return [{k: v for k, v in row.items() if not k.startswith(varying)} for row in read_jsonl(folder / "metrics.jsonl")]


def assert_same_run(folder, unbroken):
    assert [row["step"] for row in metrics(folder)] == [1, 2, 3, 4, 5, 6]
    assert all(row["grad_norm"] > 0 for row in metrics(unbroken))
    assert metrics(folder) == metrics(unbroken)
    assert torch.equal(weights(folder), weights(unbroken))
    assert read_result(folder) == read_result(unbroken)
    assert checkpoint_names(folder) == ["step-00000006.pt"]


def checkpoint_names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def start(command):
    return subprocess.Popen(
        [sys.executable, *command],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize("stage", [sft, rl])
def test_sigterm_saves_and_the_moved_folder_resumes_to_the_same_weights(stage, run, stop_at_step_4, tmp_path, capsys):
    run(stage, tmp_path / "unbroken")
    stop_at_step_4(stage, tmp_path / "stopped")
    assert checkpoint_names(tmp_path / "stopped") == ["step-00000003.pt"]
    assert not (tmp_path / "stopped/result.json").exists()
    run(stage, shutil.move(tmp_path / "stopped", tmp_path / "moved"))
    assert "Resuming after step 3" in capsys.readouterr().out
    assert_same_run(tmp_path / "moved", tmp_path / "unbroken")


def test_sigkill_in_the_middle_of_a_save_resumes_to_the_same_weights(argv, run, tmp_path, capsys):
    killed = tmp_path / "killed"
    process = start(["-c", KILLED_IN_A_SAVE, "workers.rl", *argv(rl, killed, "--checkpoint-steps", 2)])
    run(rl, tmp_path / "unbroken")
    output = process.communicate()[0]
    assert process.returncode == -signal.SIGKILL, output
    with (killed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    run(rl, killed)
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_same_run(killed, tmp_path / "unbroken")


@pytest.mark.parametrize("stage", [sft, rl])
def test_gradient_checkpointing_may_be_turned_on_midway(stage, run, stop_at_step_4, tmp_path, monkeypatch):
    run(stage, tmp_path / "unbroken")
    recomputes, step = [], Learner.step

    def noting(learner, learning_rate):
        recomputes.append(learner.policy.model.is_gradient_checkpointing)
        step(learner, learning_rate)

    monkeypatch.setattr(Learner, "step", noting)
    stop_at_step_4(stage, tmp_path / "stopped", "--no-gradient-checkpointing")
    run(stage, tmp_path / "stopped", "--gradient-checkpointing")
    assert recomputes == [False] * 3 + [True] * 3
    assert torch.equal(weights(tmp_path / "stopped"), weights(tmp_path / "unbroken"))


def test_the_last_few_checkpoints_are_kept_and_a_damaged_one_is_passed_over(run, stop_at_step_4, tmp_path, capsys):
    stop_at_step_4(sft, tmp_path, "--checkpoint-seconds", 1e-9)
    assert checkpoint_names(tmp_path) == ["step-00000002.pt", "step-00000003.pt"]
    os.truncate(tmp_path / "checkpoints/step-00000003.pt", 1000)
    run(sft, tmp_path, "--micro-batch-tokens", 32)
    assert "Resuming after step 2" in capsys.readouterr().out
    assert [row["step"] for row in metrics(tmp_path)] == [1, 2, 3, 4, 5, 6]


def test_a_checkpoint_of_another_run_or_of_a_newer_release_is_refused(run, stop_at_step_4, tmp_path):
    stop_at_step_4(sft, tmp_path)
    with pytest.raises(StageError, match="another seed"):
        run(sft, tmp_path, "--seed", 1)
    torch.save({"schema_version": 99}, tmp_path / "checkpoints/step-00000004.pt")
    with pytest.raises(StageError, match="newer release"):
        run(sft, tmp_path)


def test_a_finished_run_is_not_trained_again(run, tmp_path):
    run(sft, tmp_path)
    rows = (tmp_path / "metrics.jsonl").read_text()
    run(sft, tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == rows
    run(sft, tmp_path, "--step-cap", 2)
    assert [row["total_steps"] for row in metrics(tmp_path)] == [2, 2]


def test_two_ranks_give_the_sft_update_of_one_process(argv, run, tmp_path):
    process = start(["-m", "workers.sft", *argv(sft, tmp_path / "two", "--gpus", 2)])
    run(sft, tmp_path / "one")
    run(sft, tmp_path / "none", "--epochs", 0)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert output.count("Loading") == 2
    assert_close_runs(tmp_path / "two", tmp_path / "one", tmp_path / "none")


def test_two_nodes_save_on_sigterm_to_one_and_give_the_rl_update_of_one_process(argv, run, echo_sft, tmp_path):
    two = tmp_path / "two"
    endless = ["--schedule", "constant", "--max-steps", 1_000_000]
    with on_nodes(*[["-m", "workers.rl", *argv(rl, two, *endless, "--nodes", 2)]] * 2) as nodes:
        assert any(line.startswith("step 3/") for line in nodes[0].stdout)
        nodes[1].terminate()
        output = "".join(outputs_of(nodes))
    assert [node.returncode for node in nodes] == [143, 143], output
    assert "Traceback" not in output
    assert json.loads((two / "run.json").read_text())["run"]["status"] == "STOPPED"
    assert not list(two.glob(".ranks-*"))
    (path,) = (two / "checkpoints").iterdir()
    saved = torch.load(path)
    assert saved["step"] == len(metrics(two)) >= 3

    run(rl, tmp_path / "one", *endless, "--step-cap", saved["step"])
    expected = load_file(tmp_path / "one/adapter/adapter_model.safetensors")
    found = torch.cat([weight.flatten() for _, weight in sorted(saved["learner"]["weights"].items())])
    assert len(expected) == len(saved["learner"]["weights"])
    assert (found - weights(tmp_path / "one")).norm() < 1e-2 * (found - weights(echo_sft)).norm()
    assert_close_metrics(two, tmp_path / "one")


def test_two_ranks_sample_ahead_and_evaluate_together(argv, run, tmp_path):
    more = ["--max-async-level", 1, "--kl-weight", 0.1, "--oversampling-factor", 1.5, "--keep", "best"]
    more += ["--validation", '{"interval": 3, "num_examples": 3}', "--max-inflight-rollouts", 16]
    process = start(["-m", "workers.rl", *argv(rl, tmp_path / "two", *more, "--gpus", 2)])
    run(rl, tmp_path / "one", *more)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    two, one = metrics(tmp_path / "two"), metrics(tmp_path / "one")
    assert [row["val/policy_version"] for row in two] == [0, None, None, 3, None, None, 6]
    # After the first step, timing decides which version samples.
    for row, expected in zip(two[:2], one[:2], strict=True):
        known = {key: value for key, value in expected.items() if value is not None}
        assert {key: row[key] for key in known} == pytest.approx(known, abs=1e-4, rel=1e-3)


def assert_close_runs(folder, expected, untrained):
    assert (weights(folder) - weights(expected)).norm() < 1e-2 * (weights(expected) - weights(untrained)).norm()
    assert_close_metrics(folder, expected)


def assert_close_metrics(folder, expected):
    for row, expected_row in zip(metrics(folder), metrics(expected), strict=True):
        assert row | {"total_steps": 0} == pytest.approx(expected_row | {"total_steps": 0}, abs=1e-4, rel=1e-3)
