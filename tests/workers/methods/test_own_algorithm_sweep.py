"""The guide's sweep, launched on stand-ins for the stages: what is keyed, and what `plan` refuses."""

import os
import shutil

import pytest

from tests.orchestrator.harness import REPOSITORY
from tests.workers.methods.episodes import write_guide

pytestmark = pytest.mark.slow

CLUSTER = ("cluster.gpus=0", "cluster.cpus=2", "cluster.memory=64GB", "cluster.dashboard=false")


def test_plan_takes_the_guides_sweep_and_refuses_a_missing_function(project):
    write_guide(project.folder)
    plan = project.run("plan", "--full", "+sweep=credit", *CLUSTER)
    assert "--loss my_loss.py:sapo" in plan
    assert "rl.advantage_args has no effect with rl.advantage=group_mean" in plan
    (project.folder / "my_loss.py").write_text("def sopa(tokens): ...")
    assert "my_loss.py defines no 'sapo'" in project.run("plan", "+sweep=credit", *CLUSTER, code=2)


def test_an_edit_to_a_users_file_reruns_the_stages_that_name_it(project):
    write_guide(project.folder)
    shutil.copytree(REPOSITORY / "tests/released/stand_in", project.folder, dirs_exist_ok=True)
    env = {"PYTHONPATH": os.pathsep.join([str(project.folder), project.env["PYTHONPATH"]])}
    later = "merge check_sft check_rl baselines evaluate_sft ablations compare benchmark robustness report publish"
    words = ["+sweep=credit", *CLUSTER, *(f"stages.{name}.enabled=false" for name in later.split())]

    def results():
        project.start(*words, env=env).process.wait(300)
        stages = [stage for stage in project.manifest("credit")["stages"] if stage["stage"] in ("sft", "rl")]
        assert [stage["state"] for stage in stages] == ["ok"] * 5
        return {stage["path"]: stage["run_ids"] for stage in stages}

    before = results()
    with (project.folder / "my_loss.py").open("a") as file:
        file.write("TAU = 2\n")
    changed = [trial for path, trials in results().items() if path not in before for trial in trials]
    assert len(changed) == 2
    assert all("sapo" in trial for trial in changed)
