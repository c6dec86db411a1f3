"""Sweeps that branch from another's results, on Ray with miniature models."""

import json
import shutil
from pathlib import Path

import pytest

from orchestrator.errors import UsageError
from orchestrator.plan.plan import Invocation
from orchestrator.plan.resolution import refuse_own_results
from orchestrator.run.launch import Launch

pytestmark = pytest.mark.slow
OFFLINE = {"HF_HUB_OFFLINE": "1"}
SWEEP = """
    defaults: [/pipeline: posttrain, /model: smollm2_135m, /task: support, override /budget: rehearsal, _self_]
    sft: {learning_rate: 0.01}
    rl: {batch_size: 8}
    evaluate: {samples: 0}
    stages: {check_sft: {enabled: false}, check_rl: {enabled: false}, benchmark: {enabled: false},
      robustness: {enabled: false}}
"""


def test_rl_branches_from_a_link_a_best_folder_and_a_merge(project, monkeypatch):
    def plan(*overrides):
        with Launch(Invocation("s", ["sweep.name=b", *overrides])) as launch:
            return launch.graph(launch.plan())

    def folder(stage, trial):
        return Path(project.stage(stage, trial["id"], "b")["path"])

    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    project.sweep(SWEEP)
    project.run("+sweep=s", "training_mode=sft-baseline", env=OFFLINE)
    link = f"outputs/sweeps/s/trials/{project.manifest()['best_run_id']}/sft"
    best = "outputs/sweeps/s/best"
    assert not list(Path(best).rglob("*.pt"))

    for overrides, message in (
        ([f"rl.init={link}x"], "Did you mean"),
        ([f"rl.init={link}", "model=smollm2_360m"], "model.id=HuggingFaceTB/SmolLM2-135M-Instruct"),
        ([f"sft.init={link}", "budget=smoke"], "miniature"),
        ([f"rl.init={best}", "rl.init_optimizer=true"], "no optimizer state"),
        ([f"rl.init={best}", f"sft.init={best}"], "both set"),
    ):
        with pytest.raises(UsageError, match=message):
            plan(*overrides)
    trial = plan(f"rl.init={link}").plan.trials[0]
    with pytest.raises(UsageError, match=r"sweep\.name=NAME, or give .* outputs/stages/sft-"):
        refuse_own_results(trial.config, trial.stages.values(), project.root / "sweeps/s")

    axis = f"rl.init={link},{best}/model"
    said = project.run("+sweep=s", "sweep.name=b", axis, env=OFFLINE)
    assert "these have no effect: sft.learning_rate" in said
    of_link, of_merge = sorted(project.manifest("b")["trials"], key=lambda t: t["params"]["rl.init"] != link)
    assert [project.stage("baselines", t["id"], "b")["reused"] for t in (of_link, of_merge)] == [True, False]
    assert {project.stage(name, of_merge["id"], "b")["result"]["model"] for name in ("rl", "evaluate", "merge")} == {
        f"{best}/model"
    }
    for trial in (of_link, of_merge):
        assert not (folder("sft", trial) / "metrics.jsonl").exists()
        assert "rl over init" in (folder("ablations", trial) / "ablations.md").read_text()
        parents = json.loads((folder("rl", trial) / "lineage.json").read_text())["parents"]
        assert [parent["steps"] for parent in parents] == [2]
    card = Path("outputs/sweeps/b/best/README.md").read_text()
    assert all(words in card for words in ("## Lineage", "RL (this model)", "over the init", "A rehearsal"))
    assert "SFT" not in card.replace("SFT and RL share no prompt", "")

    shutil.rmtree(Path(link, "checkpoints"))
    assert not list(plan(axis).to_run())
    assert not {node.spec.name for node in plan(axis, "sft.epochs=2").to_run()} & {"fetch", "baselines"}
    Path(best, "model/README.md").write_text("Notes")
    assert not list(plan(axis).to_run())

    shutil.rmtree(project.root / "sweeps/s")
    moved = shutil.move(project.root, project.folder / "moved")
    project.run("report", "b", "--root", str(moved))
    assert "(parent)" in Path(moved, "sweeps/b/report.html").read_text()
