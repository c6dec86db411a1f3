"""From a data file to a model in use: `init`, the lean and winner pipelines, and `+sweep=evaluate`."""

import json
import shutil
from pathlib import Path

import pytest

from orchestrator.errors import UsageError
from tests.test_pipeline_plans import names, plan  # noqa: F401
from workers.stage.files import read_jsonl

QUICK = ["budget=rehearsal", "cluster.cpus=2", "cluster.dashboard=false"]
ROWS = "text,category\n" + "".join(f"Where is card {n}?,{'ab'[n % 2]}\n" for n in range(60))
OF_THE_BEST = {"check_sft", "check_rl", "merge", "benchmark", "robustness"}


def argvs(graph):
    return {(node.spec.name, *node.spec.argv()) for node in graph.all_nodes() if node.spec.scope == "trial"}


def test_the_lean_and_winner_pipelines_train_and_rank_with_the_commands_of_the_whole_one(plan):  # noqa: F811
    whole, lean, winner = (plan(f"pipeline={name}", "cluster.gpus=0") for name in ("posttrain", "lean", "winner"))
    trains = {"fetch", "bootstrap", "corpus", "sft", "rl"}
    assert names(lean) == trains | {"evaluate", "report", "publish"}
    assert argvs(lean) < argvs(winner) < argvs(whole)
    assert names(winner) == names(whole)
    assert [node.spec.name for node in whole.all_nodes()].count("merge") == 2
    assert sorted(node.spec.name for node in winner.all_nodes() if node.spec.of_best) == sorted(OF_THE_BEST)


def test_a_trials_stage_cannot_wait_for_one_of_the_best_trial(plan):  # noqa: F811
    with pytest.raises(UsageError, match="cannot need rl, which has scope: best"):
        plan("stages.rl.scope=best", "cluster.gpus=0")


def test_init_overwrites_nothing_and_names_a_missing_file(project):
    project.write("train.csv", ROWS)
    mine = project.write("sweeps/mine.yml", "stages: {}")
    for words, why in (("mine train.csv", "exists already"), ("new trian.csv", "train.csv"), ("train.csv", "first")):
        assert why in project.run("init", *words.split(), code=2)
    assert (list(mine.parent.iterdir()), mine.read_text()) == ([mine], "stages: {}")


@pytest.mark.slow
def test_a_file_becomes_a_winner_that_is_ranked_beside_an_outside_model(project):
    offline = {"HF_HUB_OFFLINE": "1"}
    project.write("train.csv", ROWS)
    assert "reads 'text', and writes 'category'" in project.run("init", "mine", "train.csv")
    off = [f"stages.{name}.enabled=false" for name in ("baselines", "check_sft", "benchmark", "robustness")]
    project.run("+sweep=mine", "pipeline=winner", "sft.learning_rate=1e-3,1e-2", *off, *QUICK, env=offline)
    manifest, best = project.manifest("mine"), project.root / "sweeps/mine/best"
    assert [len(project.rows(stage, "mine")) for stage in ("sft", "merge")] == [2, 1]
    assert project.stage("merge", name="mine")["run_ids"] == [manifest["best_run_id"]]
    assert (best / "model/config.json").is_file()

    shutil.copytree(best, project.folder / "ours")
    measured = Path(project.stage("evaluate", manifest["best_run_id"], "mine")["path"], "predictions/test.jsonl")
    asked = [(row["conversation"][1]["content"], row["answer"]) for row in read_jsonl(measured)]
    project.write("test.jsonl", "".join(json.dumps({"prompt": p, "answer": a}) + "\n" for p, a in asked))
    task = ["task=custom", "task.test=test.jsonl", "task.reward=exact", "task.system=Reply with the label."]
    evaluate = ["+sweep=evaluate", "models=[ours,some/model]", *task, "evaluate.max_tokens=8", *QUICK]
    project.run(*evaluate, env=offline)
    ranked = project.manifest("evaluate")
    assert {row["stage"] for row in ranked["commands"]} == {"bootstrap", "corpus", "fetch", "evaluate"}
    assert [trial["rank"] is not None for trial in ranked["trials"]] == [True, True]
    ours, outside = (project.stage("evaluate", trial["id"], "evaluate") for trial in ranked["trials"])
    again = read_jsonl(Path(ours["path"], "predictions/test.jsonl"))
    assert sorted(row["reply"] for row in again) == sorted(row["reply"] for row in read_jsonl(measured))
    assert (bool(ours["result"]["recipe"]["adapter"]), outside["result"]["recipe"]["adapter"]) == (True, None)
    assert "alerts" not in ours["result"]

    loser = next(trial["id"] for trial in manifest["trials"] if trial["id"] != manifest["best_run_id"])
    weights = "adapter/adapter_model.safetensors"
    shutil.copyfile(Path(project.stage("sft", loser, "mine")["path"], weights), project.folder / "ours" / weights)
    assert "2 to run, 4 up to date" in project.run("plan", *evaluate, env=offline)
