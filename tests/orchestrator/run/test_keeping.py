"""Paid work is never done again unexplained, and nobody but its own command writes a result."""

import json
import shutil
from pathlib import Path

import pytest

SWEEP = """
lr: 1
sweep: {metric: train.score, params: {lr: [1, 2]}}
stages:
  train: {cmd: [bash, train.sh, "${out:}", "${lr}"], disposable: [checkpoints/*]}
  evaluate: {cmd: [bash, -c, "ran evaluate", "${out:train}"]}
  promote: {cmd: [bash, -c, "cp $0/result.json best.json", "${out:train}"], scope: sweep, outputs: [best.json]}
"""
TRAIN = """
ran train $2
[ -e slow ] && [ $2 = 2 ] && hold train
[ -e broken ] && [ $2 = 2 ] && exit 1
mkdir -p $1/checkpoints/1
touch $1/optimizer.pt $1/checkpoints/1/weights
echo "{\\"score\\": $2}" > $1/result.json
"""


@pytest.fixture
def trained(project):
    project.write("train.sh", TRAIN)
    project.sweep(SWEEP)
    project.run("+sweep=s")
    (project.folder / "ran").unlink()
    return project


def scores(project):
    return [row["metric"] for row in json.loads(project.run("results", "s", "--format", "json")) if row["rank"]]


@pytest.mark.slow
def test_a_changed_result_is_explained_and_can_be_accepted_even_after_its_successor_began(trained):
    folder = Path(trained.stage("train", "lr-2")["path"])
    shutil.rmtree(folder / "checkpoints")
    assert "0 to run" in trained.run("plan", "+sweep=s")
    assert "nothing to accept" in trained.run("accept", "s", "train")
    (folder / "optimizer.pt").unlink()
    (folder / "result.json").write_text('{"score": 2.5}\n\n')
    trained.write("slow", "")
    launch = trained.start("+sweep=s")
    trained.wait_held("train")
    trained.run("cancel", "s")
    assert "train [lr-2] runs again: optimizer.pt is gone. Last time it took 0." in launch.expect(130)

    assert "it follows train" in trained.run("accept", "s", "evaluate", code=1)
    assert "Keeping train [lr-2], although optimizer.pt is gone" in trained.run("accept", "s", "train")
    for command in (["rerun", "s"], ["+sweep=s"]):
        trained.run(*command)
        assert any("as it was accepted" in notice for notice in trained.manifest()["notices"])
    assert (trained.ran(), scores(trained)) == (["train 2"], [2.5, 1])
    trained.run("archive", "s", "--to", "bundle")
    assert "reuse train [lr-2]" in trained.run("plan", "--full", "+sweep=s", "--root", "bundle")
    (folder := trained.folder / "bundle/stages" / folder.name).joinpath("result.json").write_text("{}")
    assert "result.json has changed" in trained.run("plan", "+sweep=s", "--root", "bundle")


@pytest.mark.slow
def test_an_edited_script_can_be_accepted_for_some_trials_but_another_setting_cannot(trained):
    trained.write("train.sh", f"# A comment.{TRAIN}")
    assert "train [lr-1 +1] runs again: train.sh changed" in trained.run("plan", "+sweep=s")
    trained.run("accept", "s", "train", "--trial", "lr-2")
    trained.run("+sweep=s")
    trained.run("gc", "--yes", "--dropped")
    assert "0 to run" in trained.run("+sweep=s")
    assert trained.ran() == ["evaluate", "train 1"]
    trained.sweep(SWEEP.replace('"${lr}"]', '"${lr}", more]'))
    assert "cmd changed, so it is another experiment" in trained.run("accept", "s", "train", code=1)
    assert "Did you mean" in trained.run("accept", "s", "trian", code=2)


@pytest.mark.parametrize("mishap", ["slow", "broken"])
def test_a_result_stands_until_its_forced_successor_has_finished(trained, mishap):
    trained.write(mishap, "")
    launch = trained.start("rerun", "s", "--force", "train", "--trial", "lr-2")
    if mishap == "slow":
        trained.wait_held("train")
        trained.run("cancel", "s")
    assert "The earlier results of lr-2 stand" in launch.expect(130 if mishap == "slow" else 1)
    trained.run("gc", "--yes")
    assert trained.manifest()["completed_run_ids"] == ["lr-1"]
    assert (scores(trained), json.loads((trained.folder / "best.json").read_text())) == ([2, 1], {"score": 2})
    output = trained.run("plan", "--full", "+sweep=s")
    assert "0 to run" in output
    assert "its earlier result stands" in output

    (trained.folder / mishap).unlink()
    trained.run("rerun", "s")
    assert (trained.stage("train", "lr-2")["generation"], "whole_sweep" in trained.manifest()) == (2, False)


WRITES = {
    "python appends": "[python, -c, \"import sys; open(sys.argv[1] + '/data', 'a').write('x')\"",
    "python adds": "[python, -c, \"import sys; open(sys.argv[1] + '/data2', 'w')\"",
    "python removes": "[python, -c, \"import os, sys; os.remove(sys.argv[1] + '/data')\"",
    "shell appends": '[bash, -c, "ran shell; echo x >> $0/data"',
    "shell adds": '[bash, -c, "ran shell; echo x >> $0/data2"',
}


@pytest.mark.slow
@pytest.mark.parametrize("write", WRITES)
def test_a_stage_that_writes_to_its_need_fails_and_nothing_uses_the_change(project, write):
    project.sweep(f"""
    n: 1
    sweep: {{params: {{n: [1, 2]}}}}
    cluster: {{cpus: 1, dashboard: false}}
    stages:
      prepare: {{cmd: [bash, -c, "echo x > $0/data", "${{out:}}"]}}
      train: {{cmd: {WRITES[write]}, "${{out:prepare}}", "${{n}}"]}}
    """)
    project.run("+sweep=s", code=1)
    assert [(bool(row["reason"]), "data" in row["error_message"]) for row in project.rows("train")] == [
        (True, True)
    ] * 2
    is_refused = write.startswith("python")
    assert project.ran() == ([] if is_refused else ["shell"])
    assert ("reuse prepare" in project.run("plan", "--full", "+sweep=s")) == is_refused


def test_libraries_may_leave_locks_and_caches_in_a_need(project):
    script = "import os, sys; os.chdir(sys.argv[1]); open('data', 'r+'); open('.lock', 'w'); open('cache-1.arrow', 'w')"
    stages = {
        "prepare": {"cmd": ["bash", "-c", "echo x > $0/data", "${out:}"]},
        "train": {"cmd": ["python", "-c", script, "${out:prepare}"]},
    }
    project.sweep(f"stages: {json.dumps(stages)}")
    project.run("+sweep=s")
    assert "0 to run" in project.run("plan", "+sweep=s")


@pytest.mark.parametrize("as_released", [False, True])
def test_a_link_to_a_needs_file_survives_a_move_of_the_root(project, as_released):
    project.sweep("""
    stages:
      prepare: {cmd: [bash, -c, "echo x > $0/data", "${out:}"]}
      train: {cmd: [bash, -c, "ln -s $1/data $0/link", "${out:}", "${out:prepare}"]}
    """)
    project.run("+sweep=s")
    if as_released:
        link = Path(project.stage("train")["path"], "link")
        target = link.resolve()
        link.unlink()
        link.symlink_to(target)
    project.root = project.root.rename(project.folder / "moved")
    assert "0 to run" in project.run("+sweep=s", "root=moved")
    assert Path(project.stage("train")["path"], "link").read_text() == "x\n"


@pytest.mark.slow
def test_a_sweep_stage_may_only_delete_what_is_disposable_of_the_losers(project):
    project.write(
        "tidy.py",
        """
        import json, os, shutil, sys
        loser = json.load(open(sys.argv[1]))["trials"][-1]["stages"]["train"]["path"]
        open(sys.argv[2] + ".beside", "w")
        shutil.rmtree(loser + "/checkpoints")
        for change in (lambda: shutil.rmtree(loser), lambda: open(loser + "/model", "w")):
            try:
                change()
            except PermissionError:
                os.system("bash -c 'ran refused'")
        os.system(f"echo other > {loser}/model")
        """,
    )
    project.sweep("""
    n: 1
    sweep: {params: {n: [1, 2]}}
    stages:
      train:
        cmd: [bash, -c, "cd $0; mkdir checkpoints; echo ${n} | tee model checkpoints/1", "${out:}"]
        disposable: [checkpoints/*]
      tidy: {cmd: [python, tidy.py, "${trials:}", "${out:}"], scope: sweep}
    """)
    project.run("+sweep=s", code=1)
    assert project.ran() == ["refused"] * 2
    assert project.stage("tidy")["error_message"].endswith("model has changed.")


@pytest.mark.slow
def test_accept_keeps_a_trial_that_the_last_launch_left_out_once_it_is_named(trained):
    trained.write("train.sh", f"# A comment.{TRAIN}")
    trained.run("+sweep=s", "lr=1")
    assert "train [lr-2] is not of the last launch" in trained.run("accept", "s", "train")
    assert "Keeping train [lr-2]" in trained.run("accept", "s", "train", "--trial", "*")
    assert "reuse train [lr-2]" in trained.run("plan", "--full", "+sweep=s")
