"""run.json, the keys of metrics.jsonl, the transcripts and the trackers."""

import json
import os
import sqlite3
import struct
import subprocess
import sys

import pytest

from tests.orchestrator.harness import REPOSITORY
from workers.stage.errors import StageError
from workers.stage.files import read_result

RUN_KEYS = """id name user_id team_id cluster_id status kind rollouts_per_example seq_len max_steps max_tokens
    batch_size loss teacher base_model environments run_config eval_config val_config buffer_config learning_rate
    lora_alpha max_inflight_rollouts oversampling_factor max_async_level wandb_entity wandb_project wandb_run_name
    runs_ahead queue_reason notice started_at completed_at error_message created_at updated_at failure_analysis"""
SPREADS = """reward/{} seq_len/{} prefill_len/{} decode_len/{} num_turns/{} is_truncated/{} samples_per_rollout/{}
    timing/{}/generation timing/{}/scoring timing/{}/total"""
SHARES = """solve_none/{} solve_all/{} effective_batch_size/{} filters/{}/gibberish filters/{}/repetition
    filters/{}/zero_advantage filters/{}/is_filtered stop_condition/{}/generation_truncated stop_condition/{}/max_turns
    stop_condition/{}/max_turns_reached metrics/{}/exact metrics/{}/num_turns"""
EVALUATION = """avg@1 cancelled_count errored_count completion_len/mean completion_len/max completion_len/min
    num_turns/mean num_turns/max num_turns/min is_truncated/mean no_response/mean policy_version"""
OTHERS = """step run_id timestamp batch/train pre_filters/all/dropped_rate time/step time/save_ckpt
    time/teacher_logprobs progress/tokens progress/prefill_tokens progress/decode_tokens progress/samples
    progress/problems progress/total_tokens progress/total_samples progress/total_problems
    loss entropy grad_norm learning_rate logprob_mismatch peak_memory_gb"""


def record(folder):
    return json.loads((folder / "run.json").read_text())["run"]


def test_a_run_reports_every_family_of_metrics_and_records_its_settings(train, tmp_path):
    rows = train(eval={"interval": 2, "environments": {"held": {}}}, checkpoint_steps=1, transcript_steps=3)
    scoped = [f"{key}/{end}" for key in SPREADS.split() for end in ("mean", "max", "min")] + SHARES.split()
    wanted = {key.format(scope) for key in scoped for scope in ("all", "train")} | set(OTHERS.split())
    evaluation = {f"eval/held/{key}" for key in EVALUATION.split()}
    assert {key for key in wanted | evaluation if rows[2].get(key) is None} == set()
    assert {rows[1][key] for key in evaluation} == {None}
    assert (rows[0]["step"], rows[0]["eval/held/policy_version"]) == (0, 0)
    assert min(rows[2][key] for key in ("time/save_ckpt", "timing/all/generation/min", "peak_memory_gb")) > 0

    run = record(tmp_path / "rl")
    assert set(RUN_KEYS.split()) <= run.keys()
    assert (run["id"], run["status"], run["sampler"]) == (rows[0]["run_id"], "COMPLETED", "transformers")
    assert (run["batch_size"], run["lora_alpha"], run["eval_config"]["interval"]) == (16, 32, 2)
    assert run["created_at"] <= run["started_at"] < run["completed_at"] <= run["updated_at"]

    first, third = sorted((tmp_path / "rl/rollouts").iterdir())
    assert (first.name, third.name) == ("step-000001.txt", "step-000003.txt")
    assert all(part in third.read_text() for part in ("policy 2", "reward ", "--- user\n", "--- assistant\n"))

    train(eval={"interval": 2, "environments": {"held": {}}})
    assert record(tmp_path / "rl") == run


def test_a_failure_is_recorded_and_the_next_attempt_is_the_same_run(train, tmp_path):
    with pytest.raises(StageError):
        train(adapter=tmp_path)
    failed = record(tmp_path / "rl")
    assert set(RUN_KEYS.split()) <= failed.keys()
    assert failed["status"] == "FAILED"
    assert "holds no adapter" in failed["error_message"]
    train(max_steps=1)
    run = record(tmp_path / "rl")
    assert (run["id"], run["created_at"], run["error_message"]) == (failed["id"], failed["created_at"], None)


@pytest.fixture
def offline(monkeypatch, tmp_path):
    pytest.importorskip("tensorboard")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    for name in ("DISABLE_TELEMETRY", "HTTP_REQUEST_TIMEOUT", "HTTP_REQUEST_MAX_RETRIES"):
        monkeypatch.setenv(f"MLFLOW_{name}", "")  # So that what the stage sets is undone.
        monkeypatch.delenv(f"MLFLOW_{name}")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    pytest.importorskip("mlflow")
    return pytest.importorskip("wandb")


def wandb_records(path):
    """The client's log is in LevelDB's format: blocks of 32 KiB, in which a record may be split."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        length, kind = struct.unpack_from("<HB", data, at + 4)
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def test_a_resumed_stage_continues_its_run_in_every_tracker(train, reward, offline, tmp_path, monkeypatch):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"env": reward("Stopping", at=40, once=str(tmp_path / "stopped")), "tensorboard": True}
    settings |= {"wandb_project": "letters", "wandb_entity": "team", "wandb_run_name": "first"}
    settings |= {"mlflow_experiment": "letters"}
    settings["eval"] = {"interval": 4, "environments": {"held": {"args": {"reward": "exact"}}}}
    labels = {"SWEEP": "mine", "STAGE": "rl", "RUN_NAME": "rl [lr-0.1]", "PARAMS": '{"rl.learning_rate": 0.1}'}
    for name, value in labels.items():
        monkeypatch.setenv(f"ORCHESTRATOR_{name}", value)
    monkeypatch.setenv("WANDB_RUN_GROUP", "mine")
    with pytest.raises(SystemExit, match="143"):
        train(**settings)
    client = MlflowClient()
    experiments = [client.get_experiment_by_name("letters").experiment_id]
    assert [run.info.status for run in client.search_runs(experiments)] == ["KILLED"]
    rows = train(**settings)
    expected = [(row["step"], row["reward/all/mean"]) for row in rows[1:]]
    assert len(expected) == 4

    (run,) = client.search_runs(experiments)
    assert [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "reward/all/mean")] == expected
    assert (run.info.status, run.info.run_name, run.data.tags["sweep"]) == ("FINISHED", "rl [lr-0.1]", "mine")
    assert (run.data.params["trial.rl.learning_rate"], run.data.params["batch_size"]) == ("0.1", "16")
    assert run.data.metrics["eval/held/avg_at_1"] == rows[-1]["eval/held/avg@1"]
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"

    events = EventAccumulator(str(tmp_path / "rl/tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("reward/all/mean")] == expected
    assert labels["PARAMS"].encode() in events.Tensors("trial/text_summary")[-1].tensor_proto.string_val[0]

    records = [each for path in sorted((tmp_path / "rl/wandb").rglob("*.wandb")) for each in wandb_records(path)]
    runs = {(r.run.run_id, r.run.entity, r.run.project, r.run.display_name) for r in records if r.HasField("run")}
    assert runs == {(rows[0]["run_id"], "team", "letters", "first")}
    assert [path for path in (tmp_path / "rl").rglob("*") if path.is_symlink()] == []
    started = next(record.run for record in records if record.HasField("run"))
    config = {item.key: json.loads(item.value_json) for item in started.config.update}
    assert (started.run_group, config["trial"]) == ("mine", {"rl.learning_rate": 0.1})
    logged = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in each.history.item}
        for each in records
        if each.HasField("history")
    ]
    assert [(row["step"], row["reward/all/mean"]) for row in logged[1:]] == expected
    assert not any(
        name.startswith(("wandb", "mlflow", "tensorboard")) for name in read_result(tmp_path / "rl")["recipe"]
    )


@pytest.mark.slow
def test_trials_that_start_together_share_a_new_mlflow_store(offline, tmp_path):
    script = """if True:
        import pathlib, sys, types
        from workers.training.trackers import Mlflow
        Mlflow(types.SimpleNamespace(mlflow_experiment="e", output_dir=pathlib.Path()), sys.argv[1], {}).close(None)
    """
    trials = [subprocess.Popen([sys.executable, "-c", script, run], cwd=REPOSITORY) for run in "ab"]
    assert [trial.wait() for trial in trials] == [0, 0]
    with sqlite3.connect(tmp_path / "mlflow.db") as store:
        assert store.execute("select status from runs").fetchall() == [("FINISHED",)] * 2


def test_a_tracker_that_cannot_start_does_not_end_training(train, offline, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere://")
    (tmp_path / "rl").mkdir()
    (tmp_path / "rl/tensorboard").write_text("in the way")
    assert len(train(tensorboard=True, wandb_project="no/slash", mlflow_experiment="letters", max_steps=2)) == 2
    output = capsys.readouterr().out
    for tracker in ("TensorBoard", "Weights & Biases", "MLflow"):
        assert output.count(f"Going on without {tracker}") == 1


def test_a_tracker_that_breaks_on_the_way_does_not_end_training(train, offline, monkeypatch, capsys):
    from torch.utils.tensorboard import SummaryWriter

    def full(_):
        raise OSError("no space left")

    monkeypatch.setattr(SummaryWriter, "flush", full)
    assert len(train(tensorboard=True, max_steps=2)) == 2
    assert capsys.readouterr().out.count("Going on without TensorBoard, which failed: OSError: no space left") == 1
