"""The built-in pipeline on a task whose problems and reward come from an OpenEnv server."""

import json
from pathlib import Path

import pytest

from benchmarks.openenv_learning import SWEEP
from orchestrator.plan.plan import Invocation
from orchestrator.run.launch import Launch
from tests.test_pipeline_plans import LATER, TRAINING
from workers.stage.files import read_jsonl

STAGES = (TRAINING | LATER) - {"robustness", "check_sft", "evaluate_sft"}


@pytest.fixture
def plan(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    project.write("sweeps/doors.yaml", json.dumps(SWEEP))

    def planned(*overrides):
        with Launch(Invocation("doors", list(overrides))) as launch:
            return launch.plan()

    return planned


def test_only_the_stages_that_play_wait_for_the_server_and_the_reward_ranks(plan, project):
    planned = plan("budget=rehearsal", "task.rehearsal=arithmetic")
    stages = planned.trials[0].stages
    assert (set(stages), planned.settings.metric) == (STAGES, "evaluate.validation_mean_reward")
    users = {name for name, stage in stages.items() if "doors" in [service.name for service in stage.services]}
    assert users == {"rl", "check_rl", "baselines", "evaluate", "benchmark"}
    assert "--rehearsal" not in stages["bootstrap"].argv()

    project.write("shown.jsonl", "{}\n")
    planned = plan("task.train=shown.jsonl", "task.check=reward", "stages.robustness.enabled=true")
    assert "cannot be perturbed" in str(planned.findings)
    assert set(planned.trials[0].stages) == STAGES | {"check_sft", "evaluate_sft", "robustness"}
    assert planned.settings.metric == "evaluate.validation_accuracy"


@pytest.mark.slow
def test_a_rehearsal_with_the_server_as_a_service_runs_every_stage(project):
    pytest.importorskip("openenv")
    project.write("sweeps/doors.yaml", json.dumps(SWEEP))
    project.run(
        "+sweep=doors", "budget=rehearsal", "cluster.cpus=1", "cluster.dashboard=false", env={"HF_HUB_OFFLINE": "1"}
    )
    stages = {stage["stage"]: stage for stage in project.manifest("doors")["stages"]}
    assert {row["stage"] for row in project.rows(name="doors")} == STAGES | {"doors"}
    assert (stages["sft"]["result"]["steps"], stages["rl"]["result"]["steps"]) == (0, 2)
    result = stages["evaluate"]["result"]
    assert (result["problems"], result["unscored"], result["accuracy"]) == (8, 0, None)
    assert stages["compare"]["result"]["measure"] == "mean_reward"
    assert project.manifest("doors")["best_run_id"]
    assert "plays the real task.environment" in project.manifest("doors")["caveat"]
    assert all("Which door?" in row["prompt"] for row in read_jsonl(Path(stages["check_rl"]["path"], "samples.jsonl")))
    card = (project.root / "sweeps/doors/best/README.md").read_text()
    assert "SFT trained nothing" in card
    assert "supervised fine-tuning" not in card


@pytest.mark.parametrize(("reward", "measure"), [("own.py:short", "mean_reward"), ("exact", "accuracy")])
def test_tools_are_ranked_by_reward_unless_a_rule_gives_verdicts(plan, project, reward, measure):
    project.write("own.py", "def short(reply): ...\nclass Shop: ...\n")
    project.write("rows.jsonl", "{}\n")
    project.write("sweeps/doors.yaml", json.dumps({"defaults": SWEEP["defaults"]}))
    planned = plan("task.train=rows.jsonl", "task.tools=own.py:Shop", f"task.reward={reward}")
    assert planned.settings.metric == f"evaluate.validation_{measure}"
