"""`model.tuning` as an axis of the whole pipeline, on Ray with miniature models."""

from pathlib import Path

import pytest

from tests.test_branching_pipeline import OFFLINE, SWEEP
from workers.models.artifact import find_trained


@pytest.mark.slow
def test_each_tuning_goes_through_every_stage_and_lora_is_the_default(project):
    project.sweep(SWEEP)
    project.run("+sweep=s", "sweep.name=default", env=OFFLINE)
    project.run("+sweep=s", "model.tuning=lora,qlora,full", env=OFFLINE)
    for tuning, rate in (("lora", 2e-5), ("qlora", 2e-5), ("full", 2e-6)):
        stages = {name: project.stage(name, f"model.tuning-{tuning}") for name in ("sft", "rl", "evaluate", "merge")}
        assert {stage["reused"] for stage in stages.values()} == {tuning == "lora"}
        trained = find_trained(Path(stages["rl"]["path"]))
        assert (trained.tuning, trained.lineage) == (tuning, ("sft", "rl"))
        assert stages["rl"]["result"]["recipe"]["learning_rate"] == rate
        assert stages["evaluate"]["result"]["recipe"]["adapter"] == trained.digest
        assert Path(stages["merge"]["path"], "model/model.safetensors").is_file()

    project.run("+sweep=s", "sweep.name=full", "model.tuning=full", env=OFFLINE)
    best = project.root / "sweeps/full/best"
    assert find_trained(best).digest == trained.digest
    assert "peft" not in (best / "README.md").read_text().lower()
