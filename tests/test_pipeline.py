"""The built-in pipeline, end to end on Ray with miniature models."""

import json
import re
import shutil
from pathlib import Path

import pytest

from orchestrator.formatting import dollars
from tests.hub_stand_in import running_hub
from tests.orchestrator.harness import until
from tests.test_pipeline_plans import LATER, TRAINING
from tests.workers.inference.trial import command
from workers.stage.files import read_jsonl, write_jsonl

pytestmark = pytest.mark.slow
REHEARSAL = ["+sweep=qwen_sizes", "budget=rehearsal", "model=qwen2_5_0_5b", "cluster.cpus=2", "cluster.dashboard=false"]


def test_a_rehearsal_runs_every_stage_in_both_modes_and_a_failed_upload_is_rerun_alone(project, tmp_path):
    def ran(segment):
        return sorted(row["stage"] for row in project.rows(name="qwen_sizes") if row["segment"] == segment)

    def stage(name):
        return project.stage(name, name="qwen_sizes")

    with running_hub(tmp_path / "cache") as hub:
        env = hub.env | {"PYTHONPROFILEIMPORTTIME": "1"}
        said = project.run(*REHEARSAL, "artifact_repo_id=me/model", env=env)
        manifest = project.manifest("qwen_sizes")
        assert ran(1) == sorted(TRAINING | LATER | {"own_demonstrations"})
        assert (manifest["status"], manifest["improved"], manifest["anti_hacking_passed"]) == ("ok", None, None)
        assert manifest["caveat"] is None
        assert hub.paths == []
        card = Path(stage("report")["path"], "README.md").read_text()
        assert "SFT and RL (this model)" in card
        page = (project.root / "sweeps/qwen_sizes/report.html").read_text()
        assert all("of the 8 problems tried" in text and "8 placeholder rows" in text for text in (said, card, page))

        hub.refuses = True
        upload = ["artifact_repo_id=me/model", "publish.upload=true"]
        project.run(*REHEARSAL, "training_mode=sft-baseline", *upload, env=env, code=1)
        assert ran(2) == ["ablations", "benchmark", "compare", "evaluate", "merge", "publish", "report", "robustness"]
        assert stage("evaluate")["result"] == stage("evaluate_sft")["result"]
        assert "403" in Path(stage("publish")["log"]).read_text()
        for name in ("evaluate", "ablations", "compare", "publish", "merge"):
            imported = {line.rpartition("|")[2].strip() for line in Path(stage(name)["log"]).read_text().splitlines()}
            assert ("torch" in imported) == (name == "merge")

        hub.refuses = False
        project.run("rerun", "qwen_sizes", env=hub.env)
        assert ran(3) == ["publish"]

    weights = Path(stage("sft")["path"], "adapter/adapter_model.safetensors").read_bytes()
    assert (hub.private, hub.files["adapter_model.safetensors"]) == (True, weights)
    assert json.loads(hub.files["status.json"])["training_mode"] == "sft-baseline"
    card = hub.files["README.md"].decode()
    for words in ("A rehearsal", "Qwen/Qwen2.5-0.5B-Instruct", "cut off at the limit of 16 tokens", "vllm serve"):
        assert words in card

    chats = [row["conversation"] for row in read_jsonl(Path(stage("evaluate")["path"], "predictions/test.jsonl"))]
    best = shutil.move(project.root, tmp_path / "moved") / "sweeps/qwen_sizes/best"
    assert (best / "adapter/adapter_model.safetensors").read_bytes() == weights
    assert {"config.json", "model.safetensors", "chat_template.jinja"} <= {p.name for p in (best / "model").iterdir()}

    # With no flag, although the root has moved and this launch reused the stages that knew the prompt.
    write_jsonl(tmp_path / "new.jsonl", [{"question": chat[-2]["content"]} for chat in chats])
    command("predict", "--model", best, "--input", tmp_path / "new.jsonl", "--output", tmp_path / "replies.jsonl")
    assert [row["reply"] for row in read_jsonl(tmp_path / "replies.jsonl")] == [chat[-1]["content"] for chat in chats]


def test_the_preference_sweep_rehearses_to_a_best_model_whose_card_names_dpo(project):
    off = [f"stages.{name}.enabled=false" for name in ("check_sft", "benchmark", "robustness")]
    launch = ["+sweep=preferences", "budget=rehearsal", "dpo.beta=0.1", "cluster.cpus=2", "cluster.dashboard=false"]
    project.run(*launch, *off, env={"HF_HUB_OFFLINE": "1"})
    ran = [row["stage"] for row in project.rows(name="preferences")]
    assert [ran.count(name) for name in ("sft", "dpo_reference", "dpo", "evaluate")] == [1, 1, 2, 2]
    manifest, sweep = project.manifest("preferences"), project.root / "sweeps/preferences"
    assert [rival["verdict"] for rival in manifest["lead"]["rivals"]] == ["close"]
    assert json.loads((sweep / "best/artifact.json").read_text())["lineage"] == ["sft", "dpo"]
    card = (sweep / "best/README.md").read_text()
    assert all(words in card for words in ("SFT and DPO (this model)", "paired gain in preference accuracy"))
    assert not re.search(r"\bRL\b|\brl\b|reinforcement", card)
    assert "validation preference_accuracy" in (sweep / "report.html").read_text()

    said = project.run("plan", *launch, *off, *(f"budget.max_{name}=null" for name in ("steps", "problems", "tokens")))
    assert "scaled up from a short run" in said
    assert "nothing to go by" not in said


def test_the_rewriting_sweep_trains_asynchronously_with_its_evaluations(project):
    off = [f"stages.{name}.enabled=false" for name in ("merge", "check_sft", "check_rl", "baselines", "evaluate")]
    off += [f"stages.{name}.enabled=false" for name in ("benchmark", "report", "publish")]
    project.run("+sweep=rewriting", "budget=rehearsal", "cluster.dashboard=false", *off, env={"HF_HUB_OFFLINE": "1"})
    last = json.loads(Path(project.stage("rl", name="rewriting")["path"], "metrics.jsonl").read_text().splitlines()[-1])
    measured = [f"eval/{name}/avg@1" for name in ("lenient", "strict_prose", "strict_bullets")] + ["val/avg@1"]
    assert all(last[name] is not None for name in measured)
    assert last["async_level"] == 1


def test_the_router_sweep_rehearses_on_stand_ins_and_its_summary_tells_what_it_spent(project):
    project.env.pop("TOGETHER_API_KEY", None)
    off = ("merge", "check_sft", "check_rl", "benchmark", "evaluate_sft", "robustness", "publish")
    launch = ["+sweep=router", "budget=rehearsal", "cluster.cpus=2", "cluster.dashboard=false"]
    said = project.run(*launch, *(f"stages.{name}.enabled=false" for name in off), env={"HF_HUB_OFFLINE": "1"})
    assert not any("http" in word for row in project.rows(name="router") for word in row["args"])
    assert Path(project.stage("rl", name="router")["path"], "report.json").is_file()
    calls = [call for path in project.root.glob("stages/*/calls.jsonl") for call in read_jsonl(path)]
    assert {call["provider"] for call in calls} == {"stand-in"}
    spent = sum(call["cost_usd"] for call in calls)
    assert project.manifest("router")["cost_usd"] == pytest.approx(spent, abs=1e-6)
    assert dollars(spent) in said
    page = (project.root / "sweeps" / "router" / "report.html").read_text()
    assert all("their prices are made up" in text for text in (said, project.run("results", "router"), page))
    card = Path(project.stage("report", name="router")["path"], "README.md").read_text()
    assert all(words in card for words in ("were stand-ins", "always @math", "always @words", "always @units"))
    until(lambda: not project.processes())


def test_new_test_data_trains_nothing_again_unless_it_takes_training_rows(project):
    def table(numbers):
        return "prompt,answer\n" + "".join(f"What follows {n}?,{n + 1}\n" for n in numbers)

    def launch(*overrides):
        project.run("+sweep=s", *overrides, env={"HF_HUB_OFFLINE": "1"})
        rows = (row for row in project.rows() if row["segment"] == project.manifest()["segment"])
        return {row["stage"] for row in rows}

    project.write("train.csv", table(range(40)))
    for name, numbers in (("test", range(100, 108)), ("other", range(200, 208)), ("overlapping", range(20))):
        project.write(f"{name}.csv", table(numbers))
    off = (LATER | {"merge", "check_sft", "check_rl"}) - {"merge", "evaluate", "evaluate_sft"}
    project.sweep(f"""
    defaults: [/pipeline: posttrain, /model: qwen2_5_0_5b, /task: custom, override /budget: rehearsal, _self_]
    task: {{train: train.csv, test: test.csv, reward: exact}}
    sft: {{demonstrations: own}}
    stages: {json.dumps({"bootstrap": {"args": {"rehearsal": None}}} | {name: {"enabled": False} for name in off})}
    """)
    training = {"own_demonstrations", "sft", "rl", "merge"}
    assert training < launch()
    assert launch("task.test=other.csv", "+task.splits.hard=test.csv") == {
        "bootstrap",
        "corpus",
        "evaluate",
        "evaluate_sft",
    }
    assert training < launch("task.test=overlapping.csv")
