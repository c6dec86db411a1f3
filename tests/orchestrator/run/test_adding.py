import pytest

from tests.orchestrator.harness import until
from tests.orchestrator.run.counting import counting_sweep, steps

pytestmark = pytest.mark.slow


def states(project):
    return {trial["id"]: trial["state"] for trial in project.manifest()["trials"]}


def test_a_running_sweep_checks_new_trials_and_starts_them_at_once(project):
    counting_sweep(
        project, "params: {lr: [1], steps: [2, 6]}", "  last: {scope: sweep, cmd: [cp, '${trials:}', '${out:}']}"
    )
    project.write("1@2.wait", "")
    launch = project.start("+sweep=s")
    project.wait_held("1@2")
    assert "Did you mean lr?" in project.run("add", "s", "lrr=2", code=2)
    assert "CPU" in project.run("add", "s", "stages.train.resources.cpus=64", code=2)
    assert "has all of that already" in project.run("add", "s", "lr=1")
    assert "Added 2 trials: lr-5_steps-2, lr-5_steps-6." in project.run("add", "s", "lr=5")
    until(lambda: states(project)["lr-5_steps-6"] == "ok")
    project.run("add", "s", "lr=1", "steps=4")
    project.release("1@2")
    launch.expect(0)
    assert project.ran() == steps(lr1=6, lr5=6)
    assert list(states(project).values()) == ["ok"] * 5
    assert (project.manifest()["segment"], project.manifest()["best_run_id"]) == (1, "lr-5_steps-6")


@pytest.mark.parametrize("words", [("rerun", "s"), ("+sweep=s",)])
def test_added_trials_survive_a_crash(project, words):
    counting_sweep(project, "params: {lr: [1]}", "cluster: {cpus: 1, dashboard: false}")
    project.write("1@2.wait", "")
    launch = project.start("+sweep=s")
    project.wait_held("1@2")
    project.run("add", "s", "lr=2", "steps=3")
    launch.process.kill()
    until(lambda: not project.processes())
    project.release("1@2")
    project.run(*words)
    assert states(project) == {"lr-1": "ok", "lr-2_steps-3": "ok"}
    assert project.ran() == steps(lr1=9, lr2=3)


def test_a_finished_sweep_is_launched_and_its_new_trial_has_the_reruns_override(project):
    counting_sweep(project, "params: {lr: [1, 4]}", "  last: {scope: sweep, cmd: [cp, '${trials:}', '${out:}']}")
    project.run("+sweep=s")
    project.run("rerun", "s", "--trial", "lr-4", "--force", "train", "seed=7")
    (project.folder / "ran").unlink()
    project.run("add", "s", "lr=4", "steps=10")
    project.run("rerun", "s")
    assert project.ran() == ["4@10"]
    assert project.stage("score", "lr-4_steps-10")["result"] == {"score": 9.07}
    assert project.stage("last")["run_ids"] == ["lr-1", "lr-4", "lr-4_steps-10"]
    assert "the sweep is a grid" in project.run("add", "s", "sweep.search.trials=4", code=2)


def test_an_added_setting_is_an_axis_for_the_next_addition(project):
    counting_sweep(project, "params: {steps: [2]}")
    project.run("+sweep=s")
    project.run("add", "s", "lr=2")
    project.run("add", "s", "steps=3")
    assert set(states(project)) == {"steps-2", "steps-2_lr-2", "steps-3", "steps-3_lr-2"}
    assert project.ran() == steps(lr1=3, lr2=3)


@pytest.mark.parametrize("method", ["random", "tpe"])
def test_a_searchs_budget_is_raised_running_or_not_and_named_trials_cost_none(project, method):
    search = f"params: {{lr: 'int(interval(1, 50))'}}, search: {{method: {method}, trials: 2}}"
    counting_sweep(project, search, "  first: {cmd: [bash, -c, hold first]}")
    launch = project.start("+sweep=s", "steps=1")
    project.wait_held("first")
    project.run("add", "s", "lr=60")
    assert "up to 3 settings" in project.run("add", "s", "sweep.search.trials=3")
    project.release("first")
    launch.expect(0)
    assert len(project.ran()) == 4
    project.run("add", "s", "sweep.search.trials=5")
    project.run("rerun", "s")
    assert len(set(project.ran())) == len(project.ran()) == len(states(project)) == 6
    assert (project.manifest()["search"]["used"], project.manifest()["search"]["budget"]) == (5, 5)
