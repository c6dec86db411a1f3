"""The built-in pipeline: planned in every shape, and run end to end on Ray with miniature models."""

import json
import shutil
from pathlib import Path

import pytest

from orchestrator.plan.plan import Recipe
from orchestrator.run.launch import Launch
from tests.hub_stand_in import running_hub

TRAINING = {"bootstrap", "fetch", "corpus", "sft", "rl"}
FOLLOWING_EVALUATE = {"evaluate_sft", "ablations", "compare", "robustness"}
LATER = {
    "merge",
    "check_sft",
    "check_rl",
    "baselines",
    "evaluate",
    "benchmark",
    "report",
    "publish",
} | FOLLOWING_EVALUATE
REHEARSAL = ["+sweep=qwen_sizes", "budget=rehearsal", "model=qwen2_5_0_5b", "cluster.cpus=2", "cluster.dashboard=false"]


@pytest.fixture
def plan(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)

    def graph_of(*overrides):
        with Launch(Recipe("quickstart", list(overrides))) as launch:
            return launch.graph(launch.plan())

    return graph_of


def names(graph):
    return {node.spec.name for node in graph.all_nodes()}


@pytest.mark.parametrize("stage", sorted(LATER))
def test_any_stage_after_rl_can_be_switched_off(plan, stage):
    graph = plan(f"stages.{stage}.enabled=false", "rl.learning_rate=1e-4", "training_mode=full,sft-baseline")
    assert names(graph) == TRAINING | LATER - {stage} - (FOLLOWING_EVALUATE if stage == "evaluate" else set())


def test_trials_share_the_base_and_sft_evaluations_and_only_stages_that_generate_hold_a_gpu(plan):
    nodes = plan("training_mode=full,sft-baseline", "cluster.gpus=1").all_nodes()
    for shared in ("baselines", "evaluate_sft", "check_sft"):
        assert [len(node.trials) for node in nodes if node.spec.name == shared] == [4]
    idle = {node.spec.name for node in nodes if not node.spec.resources.gpus}
    assert idle == {"bootstrap", "fetch", "corpus", "merge", "evaluate", "ablations", "compare", "report", "publish"}
    evaluations = [node.spec for node in nodes if node.spec.name == "evaluate"]
    assert sorted((spec.resources.gpus, "--reuse" in spec.argv()) for spec in evaluations) == [
        (0, True),
        (1, False),
        (1, False),
    ]


def test_chat_data_drops_rl_and_is_ranked_by_loss(plan, project):
    project.write("chats.jsonl", '{"messages": []}\n')
    graph = plan("task=custom", "task.train=chats.jsonl")
    assert names(graph) == (TRAINING | LATER) - {"rl", "check_rl"}
    assert (graph.plan.settings.metric, graph.plan.settings.goal) == ("evaluate.validation_loss", "min")


def test_a_rehearsal_runs_every_stage_in_both_modes_and_a_failed_upload_is_rerun_alone(project, tmp_path):
    def ran(segment):
        return sorted(row["stage"] for row in project.rows(name="qwen_sizes") if row["segment"] == segment)

    def stage(name):
        return project.stage(name, name="qwen_sizes")

    with running_hub(tmp_path / "cache") as hub:
        env = hub.env | {"PYTHONPROFILEIMPORTTIME": "1"}
        project.run(*REHEARSAL, "artifact_repo_id=me/model", env=env)
        manifest = project.manifest("qwen_sizes")
        assert ran(1) == sorted(TRAINING | LATER)
        assert (manifest["status"], manifest["improved"], manifest["anti_hacking_passed"]) == ("ok", None, None)
        assert hub.paths == []
        assert "SFT and RL (this model)" in Path(stage("report")["path"], "README.md").read_text()

        hub.refuses = True
        upload = ["artifact_repo_id=me/model", "publish.upload=true"]
        project.run(*REHEARSAL, "training_mode=sft-baseline", *upload, env=env, code=1)
        assert ran(2) == ["ablations", "benchmark", "compare", "evaluate", "merge", "publish", "report", "robustness"]
        assert stage("evaluate")["result"] == stage("evaluate_sft")["result"]
        assert "403" in Path(stage("publish")["log"]).read_text()
        for name in ("evaluate", "ablations", "compare", "report", "publish", "merge"):
            imported = {line.rpartition("|")[2].strip() for line in Path(stage(name)["log"]).read_text().splitlines()}
            assert ("torch" in imported) == (name == "merge")

        hub.refuses = False
        project.run("rerun", "qwen_sizes", env=hub.env)
        assert ran(3) == ["publish"]

    weights = Path(stage("sft")["path"], "adapter/adapter_model.safetensors").read_bytes()
    assert (hub.private, hub.files["adapter_model.safetensors"]) == (True, weights)
    assert json.loads(hub.files["status.json"])["training_mode"] == "sft-baseline"
    card = hub.files["README.md"].decode()
    for words in ("A rehearsal", "Qwen/Qwen2.5-0.5B-Instruct", "cut off at the limit of 16 tokens"):
        assert words in card

    best = shutil.move(project.root, tmp_path / "moved") / "sweeps/qwen_sizes/best"
    assert (best / "adapter/adapter_model.safetensors").read_bytes() == weights
    assert {"config.json", "model.safetensors", "chat_template.jinja"} <= {p.name for p in (best / "model").iterdir()}
