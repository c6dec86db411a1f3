from dataclasses import asdict

import pytest

from orchestrator.errors import UsageError
from orchestrator.plan.additions import with_addition
from orchestrator.plan.planner import Planner

STAGE = """
size: none
lr: 0.5
seed: 0
steps: 9
stages:
  a: {cmd: [echo, "${size}", "${lr}", "${seed}"], args: {steps: "${steps}"}, grows: steps}
"""
ZIPPED = STAGE + "sweep: {params: {size: [s, m, l], lr: [0.1, 0.1, 0.3]}, zip: [[size, lr]]}"
PICKED = STAGE + "sweep: {params: [{size: s, lr: 0.1}, {lr: 0.3, size: l}, {size: 'a,b'}]}"


def settings(plan):
    return ["/".join(trial.stages["a"].argv()[1:4]) for trial in plan.trials]


@pytest.mark.parametrize(
    ("sweep", "overrides", "expected"),
    [
        (ZIPPED, [], "s/0.1/0 m/0.1/0 l/0.3/0"),
        (ZIPPED, ["size=s,l", "seed=1,2"], "s/0.1/1 s/0.1/2 l/0.3/1 l/0.3/2"),
        (ZIPPED, ["lr=0.1"], "s/0.1/0 m/0.1/0"),
        (ZIPPED, ["lr=0.7"], "s/0.7/0 m/0.7/0 l/0.7/0"),
        (ZIPPED, ["lr=2,2,1"], "s/2/0 m/2/0 l/1/0"),
        (ZIPPED, ["size=x,y", "lr=1,2"], "x/1/0 y/2/0"),
        (ZIPPED, ["sweep.cases=[{when:{size:m},skip:true}]"], "s/0.1/0 l/0.3/0"),
        (STAGE, ["size=x,y", "lr=1,2", "sweep.zip=[size,lr]"], "x/1/0 y/2/0"),
        (PICKED, [], "s/0.1/0 l/0.3/0 a,b/0.5/0"),
        (PICKED, ["lr=0.3", "seed=1,2"], "l/0.3/1 l/0.3/2"),
        (PICKED, ["lr=0.7"], "s/0.7/0 l/0.7/0 a,b/0.7/0"),
        (PICKED, ["sweep.cases=[{when:{lr:0.5},set:{seed:4}}]"], "s/0.1/0 l/0.3/0 a,b/0.5/4"),
        (STAGE + "sizes: ???\nsweep: {params: {size: '${sizes}'}}", ["sizes=[x,y]"], "x/0.5/0 y/0.5/0"),
        (STAGE + "sizes: ???\nsweep: {params: {size: '${sizes}'}}", ["sizes=x,y"], "x/0.5/0 y/0.5/0"),
    ],
)
def test_the_trials_of_a_launch_and_of_its_rerun(graph_of, sweep, overrides, expected):
    plan = graph_of(sweep, *overrides).plan
    assert settings(plan) == expected.split()
    again = Planner(plan.invocation).plan()
    assert (settings(again), [t.id for t in again.trials]) == (settings(plan), [t.id for t in plan.trials])


@pytest.mark.parametrize(
    ("sweep", "overrides", "message"),
    [
        (ZIPPED, ["lr=1,2"], "size has 3, lr has 2"),
        (ZIPPED, ["sweep.zip=[[size,lrr]]"], "Did you mean lr"),
        (ZIPPED, ["sweep.zip=[[size,lr],[lr,size]]"], "named twice"),
        (ZIPPED, ["sweep.search.method=random", "sweep.search.trials=2"], "sweep.zip ties axes"),
        (PICKED, ["sweep.search.method=random", "sweep.search.trials=2"], "lists whole trials"),
        (PICKED, ["size=s", "lr=0.3"], "none of the hand-picked trials"),
        (STAGE + "sweep: {params: [{sise: s}]}", [], r"params\[0\].*Did you mean size"),
        (STAGE + "sweep: {params: [lr]}", [], "expected a trial's settings"),
        (STAGE + "sweep: {params: [{size: 3.10}]}", [], "3.10 is read as 3.1"),
        (STAGE + "sizes: ???\nsweep: {params: {size: '${sizes}'}}", [], "sizes has no value"),
    ],
)
def test_what_cannot_work_is_refused(graph_of, sweep, overrides, message):
    with pytest.raises(UsageError, match=message):
        graph_of(sweep, *overrides)


def test_add_keeps_zipped_axes_together(graph_of):
    plan = graph_of(ZIPPED).plan
    header = {"recipe": asdict(plan.invocation), "trials": [{"id": t.id, "params": t.params} for t in plan.trials]}

    def added(*overrides):
        return settings(Planner(with_addition(header, list(overrides))).plan())[3:]

    assert added("size=x,y", "lr=1,1") == ["x/1/0", "y/1/0"]
    assert added("seed=1") == ["s/0.1/1", "m/0.1/1", "l/0.3/1"]
    with pytest.raises(UsageError, match="size and lr advance together"):
        added("size=x")


def test_zipped_seeds_count_once_in_an_average(graph_of):
    sweep = STAGE + "sweep: {params: {size: [s, l], lr: [1, 2], seed: [1, 2]}, zip: [[lr, seed]], metric: a.x}"
    assert graph_of(sweep, "sweep.average_over=[lr,seed]").plan.group_size == 2


@pytest.mark.parametrize("sweep", [ZIPPED, PICKED])
def test_halving_starts_each_trial_at_the_first_budget(graph_of, sweep):
    plan = graph_of(sweep, "sweep.metric=a.x", "sweep.prune.method=halving").plan
    assert [trial.stages["a"].args["steps"] for trial in plan.trials] == [1, 1, 1]


def test_a_list_replaces_the_axes_of_the_sweep_that_it_extends(graph_of, project):
    project.sweep(STAGE + "sweep: {params: {lr: [1, 2]}}", "base")
    assert settings(graph_of("defaults: [base, _self_]\nsweep: {params: [{seed: 3}]}").plan) == ["none/0.5/3"]


@pytest.mark.slow
def test_hand_picked_trials_are_added_to_and_reported_and_only_the_best_is_polished(project):
    project.sweep("""
        size: 1
        lr: 5
        sweep: {params: [{size: 2}, {lr: 7, size: 3}, {lr: 6}], metric: train.score}
        stages:
          train:
            cmd: [bash, -c, 'echo "{\\"score\\": ${size}${lr}}" > $0/result.json', "${out:}"]
          polish: {cmd: [bash, -c, "ran polish ${size}", "${out:train}"], scope: best}
    """)
    project.run("+sweep=s")
    assert (project.manifest()["best_run_id"], project.ran()) == ("lr-7_size-3", ["polish 3"])
    project.run("add", "s", "lr=8")
    ranked = sorted(project.manifest()["trials"], key=lambda trial: trial["rank"])
    assert [trial["metric"] for trial in ranked] == [38, 37, 28, 25, 18, 16]
    assert project.ran() == ["polish 3"] * 2
    assert [link.parent.name for link in project.root.glob("sweeps/s/trials/*/polish")] == [ranked[0]["id"]]
    assert "runs for the best trial" in project.run("rerun", "s", "--trial", "lr-6", "--force", "polish")
    assert "lr-6" in project.run("results", "s", "--format", "csv")
    assert "lr-6" in (project.root / "sweeps/s/report.html").read_text()
