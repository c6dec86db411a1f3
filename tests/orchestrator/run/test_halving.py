import pytest

from orchestrator.errors import UsageError
from tests.orchestrator.harness import until
from tests.orchestrator.run.counting import counting_sweep, steps

NINE = "params: {lr: 'range(1, 10)'}, prune: {method: halving}"
HALVED = dict.fromkeys((f"lr{n}" for n in range(1, 10)), 1) | {"lr4": 3, "lr6": 3, "lr5": 9}


def promoted(project):
    return [ours["promoted"] for ours in project.manifest()["halving"]["rounds"]]


@pytest.mark.slow
def test_only_the_best_share_grows_even_if_the_best_ends_last_and_the_driver_dies(project):
    counting_sweep(project, NINE)
    assert "9 to 1, 3 to 3, 1 to 9" in project.run("plan", "+sweep=s")
    project.write("5@1.wait", "")
    project.write("5@3.wait", "")
    launch = project.start("+sweep=s")
    project.wait_held("5@1")
    until(lambda: len(project.manifest()["completed_run_ids"]) == 8)
    assert len(project.manifest()["trials"]) == 9
    project.release("5@1")
    project.wait_held("5@3")
    until(lambda: len(project.manifest()["completed_run_ids"]) == 11)
    launch.process.kill()
    until(lambda: not project.processes())
    project.release("5@3")
    project.run("rerun", "s")
    assert project.ran() == steps(**HALVED)
    assert promoted(project) == [["lr-4_steps-1", "lr-5_steps-1", "lr-6_steps-1"], ["lr-5_steps-3"], None]
    assert [trial["state"] for trial in project.manifest()["trials"]] == ["ok"] * 13
    assert project.manifest()["best_run_id"] == "lr-5_steps-9"
    assert "13 trials, 26 distinct stages: 0 to run" in project.run("+sweep=s")

    project.run("add", "s", "lr=6", "steps=5")
    assert project.ran() == steps(**HALVED | {"lr6": 5})
    project.run("rerun", "s", "sweep.prune=null", "--trial", "lr-1_steps-1")
    assert project.ran() == steps(**HALVED | {"lr6": 5, "lr1": 9})
    project.run("rerun", "s")
    assert project.ran() == steps(**dict.fromkeys(HALVED, 9))


@pytest.mark.slow
def test_a_failed_or_added_trial_competes_once_it_has_a_score(project):
    counting_sweep(project, "params: {lr: [1, 2, 3]}, prune: {method: halving, min_step: 3}")
    project.write("3@1.fail", "")
    project.run("+sweep=s", code=1)
    assert promoted(project) == [["lr-2_steps-3"], None]
    (project.folder / "3@1.fail").unlink()
    project.write("3@4.wait", "")
    launch = project.start("rerun", "s")
    project.wait_held("3@4")
    project.run("add", "s", "lr=5")
    project.release("3@4")
    launch.expect(0)
    assert promoted(project) == [["lr-3_steps-3", "lr-5_steps-3"], None]
    assert project.ran() == steps(lr1=3, lr2=9, lr3=9, lr5=9)

    (project.folder / "ran").unlink()
    project.run("rerun", "s", "--force", "train")
    assert project.ran() == steps(lr1=3, lr2=3, lr3=9, lr5=9)


@pytest.mark.slow
def test_seeds_go_on_together_ties_go_by_order_and_no_metric_fails_the_sweep(project):
    sweep = "params: {lr: [6, 4], seed: [0, 1]}, average_over: [seed], prune: {method: halving, min_step: 5}"
    counting_sweep(project, sweep)
    project.run("+sweep=s")
    assert promoted(project) == [["lr-6_seed-0_steps-5", "lr-6_seed-1_steps-5"], None]
    assert "no trial has a score.scor" in project.run("+sweep=s", "sweep.metric=score.scor", code=1)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("steps=3,9", "halving chooses steps itself"),
        ("steps=null", "needs the whole budget in steps"),
        ("sweep.prune.min_step=9", "9 is not below steps"),
        ("sweep.prune.stage=score", "score has none"),
        ("sweep.prune.metric=loss", "halving goes by sweep.metric"),
        ("sweep.metric=null", "needs sweep.metric"),
        ("stages.train.grows=null", "needs a stage with `grows`"),
        ("seed=${steps}", "more of stages.train than its `grows` depends on steps"),
        ("sweep.cases=[{when:{lr:1},set:{steps:3}}]", "sweep.cases sets or skips it again"),
        ("sweep.search={method:tpe,trials:3}", "tpe would have nothing to learn from"),
    ],
)
def test_what_cannot_be_halved_is_a_config_error(project, graph_of, override, words):
    counting_sweep(project, NINE)
    with pytest.raises(UsageError, match=words):
        graph_of(None, override)
