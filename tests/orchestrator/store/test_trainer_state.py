"""A Trainer's state as a stage's metrics and result."""

import json
import os
import sqlite3
import time

import pytest

from orchestrator.plan.settings import PruneSettings
from orchestrator.run.adaptive.pruning import Curve
from orchestrator.store.metrics import latest_metrics, metrics_rows, read_result_file
from orchestrator.store.trainer_state import SeveralTrainers
from tests.orchestrator.harness import REPOSITORY

LOSSES = {2: 3.0, 4: 1.0, 6: 2.0}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "stages/train-abc").mkdir(parents=True)
    return folder


def save(output_dir, step, losses=LOSSES, age=0, **values):
    history = [{"step": at, name: loss} for at, loss in losses.items() if at <= step for name in ("loss", "eval_loss")]
    (path := output_dir / f"checkpoint-{step}/trainer_state.json").parent.mkdir(parents=True)
    path.write_text(json.dumps({"global_step": step, "max_steps": 6, "log_history": history} | values))
    os.utime(path, (time.time() - age,) * 2)
    return path


def test_the_curve_grows_with_each_whole_checkpoint(folder):
    curve = Curve(folder / "metrics.jsonl", PruneSettings(stage="train", metric="eval_loss", min_step=2, factor=2))
    assert (curve.read(), read_result_file(folder / "result.json")) == ([], None)
    save(folder / "model", 2, age=9)
    assert (curve.read(), curve.read()) == ([2], [])
    last = save(folder / "model", 6)
    whole = last.read_text()
    last.write_text(whole[:40])
    assert (curve.read(), curve.is_over) == ([], False)
    assert "older than the end of training" in read_result_file(folder / "result.json")["warnings"][0]
    last.write_text(whole)
    assert (curve.read(), curve.at_rung, curve.is_over) == ([4], {2: 3.0, 4: 1.0}, True)
    assert list(metrics_rows(curve.path))[1] == {"step": 4, "loss": 1.0, "eval_loss": 1.0, "total_steps": 6}
    assert read_result_file(folder / "result.json") == {"loss": 2.0, "eval_loss": 2.0, "global_step": 6, "kept_step": 6}


def test_a_stages_own_files_come_first(folder):
    save(folder, 6)
    (folder / "result.json").write_text('{"mine": 1}')
    (folder / "metrics.jsonl").write_text('{"step": 1}\n')
    assert read_result_file(folder / "result.json") == {"mine": 1}
    assert list(metrics_rows(folder / "metrics.jsonl")) == [latest_metrics(folder / "metrics.jsonl")] == [{"step": 1}]


def test_a_diverged_run_has_no_loss_rather_than_an_earlier_one(folder):
    save(folder, 6, LOSSES | {6: float("nan")})
    assert read_result_file(folder / "result.json")["eval_loss"] is None


def test_an_earlier_attempts_higher_checkpoint_does_not_count(folder):
    save(folder, 6, age=9)
    save(folder, 2, {2: 5.0})
    result = read_result_file(folder / "result.json")
    assert result["eval_loss"] == 5.0
    assert "another run" in result["warnings"][-1]


def test_of_two_trainers_one_must_be_named(folder):
    save(folder / "sft", 6)
    save(folder / "dpo", 4)
    with pytest.raises(SeveralTrainers, match=r"\(dpo, sft\)"):
        read_result_file(folder / "result.json")
    assert list(metrics_rows(folder / "metrics.jsonl")) == []
    assert read_result_file(folder / "dpo")["global_step"] == latest_metrics(folder / "dpo")["step"] == 4


@pytest.mark.slow
def test_trls_own_script_is_pruned_and_ranked_by_the_model_that_it_kept(project, tmp_path):
    """The manual's sweep. One slot, so that trials come in order, and the second would never end unless pruned."""
    pytest.importorskip("trl")
    from workers.models.miniature import build_miniature

    build_miniature("llama", tmp_path / "model")
    project.write("data/train.jsonl", '{"text": "a b a b a b"}\n' * 8)
    project.write("data/test.jsonl", '{"text": "a b a b z z z z"}\n' * 2)
    page = (REPOSITORY / "docs/reference/trainer-scripts.md").read_text()
    project.write("sweeps/documented.yaml", page.split("```yaml\n")[1].split("```")[0])
    project.sweep(f"""
        defaults: [documented, _self_]
        steps: 12
        sweep:
          params: {{lr: [0.02, 0.0]}}
          prune: {{min_step: 2}}
          cases: [{{when: {{lr: 0.0}}, set: {{steps: 1000000}}}}]
        stages:
          train:
            args:
              model_name_or_path: {tmp_path / "model"}
              max_steps: ${{steps}}
              logging_steps: 1
              eval_steps: 2
              save_steps: 2
              save_total_limit: 2
              load_best_model_at_end: true
              use_cpu: true
              bf16: false
              gradient_checkpointing: false
            resources: {{gpus: 0}}
            disposable: [checkpoint-*]
        cluster: {{cpus: 1, dashboard: false}}
    """)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(tmp_path / "hf")}
    output = project.run("+sweep=s", env=offline)
    assert "Pruning lr-0.0: at step 2 its eval_loss" in output

    stage = project.stage("train", "lr-0.02")
    kept = project.root / stage["path"]
    state = json.loads((kept / "checkpoint-12/trainer_state.json").read_text())
    losses = {row["step"]: row["eval_loss"] for row in state["log_history"] if "eval_loss" in row}
    best, *_ = project.manifest()["trials"]
    assert (best["id"], best["metric"]) == ("lr-0.02", min(losses.values()))
    assert best["metric"] < losses[12]
    with sqlite3.connect(next(project.root.glob("*.db"))) as database:
        assert database.execute("select count(*) from metric_files").fetchone() == (2,)

    project.run("gc", "--disposable", "--yes")
    assert not list(kept.glob("checkpoint-*/trainer_state.json"))
    rows = metrics_rows(kept / "metrics.jsonl")
    assert {row["step"]: row["eval_loss"] for row in rows if "eval_loss" in row} == losses
