import json
from pathlib import Path

import pytest

from orchestrator.plan.stage import StageSpec
from orchestrator.run.keys.growing import length_of
from tests.orchestrator.harness import until
from tests.orchestrator.run.counting import counting_sweep, steps


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).iterdir()}


@pytest.mark.parametrize("style", [None, "{name}={value}", "{value}"])
@pytest.mark.parametrize(
    ("shorter", "longer", "raised"),
    [
        ((9, 1), (10, 1), ["steps"]),
        ((9, 0.5), (10, 1), ["steps", "epochs"]),
        ((9, 2), (10, 1), []),
        ((10, 1), (10, 1), []),
        ((-1, 1), (10, 1), []),
        ((0, 1), (10, 1), []),
        (("1ep", 1), ("2ep", 1), []),
    ],
)
def test_a_length_is_raised_only_if_nothing_is_smaller_or_may_mean_no_limit(style, shorter, longer, raised):
    def length(values):
        args = dict(zip(("steps", "epochs"), values, strict=True))
        return length_of(StageSpec("a", args=args, arg_format=style, grows=tuple(args)))

    assert length(longer).raised_from(length(shorter)) == raised


@pytest.mark.slow
def test_an_axis_of_lengths_is_one_chain_whose_shorter_trials_are_scored_meanwhile(project):
    counting_sweep(project, "params: {steps: [8, 2, 4]}")
    assert "It grows from train [steps-4]." in project.run("plan", "--full", "+sweep=s")
    project.write("1@6.wait", "")
    launch = project.start("+sweep=s")
    project.wait_held("1@6")
    until(lambda: project.stage("score", "steps-4").get("state") == "ok")
    before = contents(project.stage("train", "steps-4")["path"])
    project.release("1@6")
    assert "Growing 2 stages from shorter results saved" in launch.expect(0)
    assert project.ran() == steps(lr1=8)
    two, four, eight = (project.stage("train", f"steps-{n}") for n in (2, 4, 8))
    assert [s["grew_from"] for s in (two, four, eight)] == [None, f"train-{two['key']}", f"train-{four['key']}"]
    assert eight["saved_seconds"] == pytest.approx(two["elapsed_seconds"] + four["elapsed_seconds"], abs=0.01)
    assert contents(four["path"]) == before

    (project.folder / "ran").unlink()
    project.run("rerun", "s", "--force", "train")
    assert project.ran() == steps(lr1=8)


@pytest.mark.slow
def test_a_failed_link_blocks_no_longer_one_and_a_retry_remembers_what_it_grew_from(project):
    counting_sweep(project, "params: {steps: [2, 4, 6]}")
    project.write("1@4.fail", "")
    project.run("+sweep=s", code=1)
    assert [project.stage("train", f"steps-{n}")["state"] for n in (2, 4, 6)] == ["ok", "failed", "failed"]
    (project.folder / "1@4.fail").unlink()
    project.run("rerun", "s")
    assert project.stage("train", "steps-6")["grew_from"] == f"train-{project.stage('train', 'steps-2')['key']}"
    assert project.ran().count("1@2") == 1


@pytest.mark.slow
def test_another_sweep_grows_the_nearest_result_that_still_has_its_checkpoint(project):
    counting_sweep(project, "params: {steps: [2, 4]}")
    counting_sweep(project, name="other")
    project.run("+sweep=s")
    Path(project.stage("train", "steps-4")["path"], "checkpoint").unlink()
    project.run("+sweep=other")
    assert project.stage("train", name="other")["grew_from"] == f"train-{project.stage('train', 'steps-2')['key']}"
    Path(project.stage("train", "steps-2")["path"], "checkpoint").unlink()
    assert "checkpoint is gone" in project.run("plan", "+sweep=other", "steps=5")
    Path(project.stage("train", "steps-2")["path"], "metrics.jsonl").write_text("")
    project.run("accept", "s", "train")
    assert "It grows from" not in project.run("plan", "--full", "+sweep=other", "steps=5")


@pytest.mark.slow
def test_a_command_that_leaves_the_shorter_result_as_its_own_has_failed(project):
    project.sweep("""
        stages:
          train:
            cmd: [bash, -c, 'test -e $0/result.json || echo {} > $0/result.json', "${out:}"]
            args: {steps: 1}
            grows: steps
        sweep: {params: {stages.train.args.steps: [1, 2]}}
    """)
    assert "Its result.json is still that of train-" in project.run("+sweep=s", code=1)
    assert "is still that of" in project.run("rerun", "s", code=1)


@pytest.mark.slow
def test_a_check_can_rule_growing_out_and_plan_says_why(project):
    answer = json.dumps([{"argument": "steps", "cannot_grow": "its rate decays."}])
    project.write("check.py", f"import json, sys; print(json.dumps([{answer} for _ in json.load(sys.stdin)]))")
    counting_sweep(project, "params: {steps: [1, 2]}")
    check = "stages.train.check=[python,check.py]"
    assert "train [steps-2] trains afresh: its rate decays." in project.run("plan", "+sweep=s", check)
    project.run("+sweep=s", check)
    assert project.ran() == ["1@1", "1@1", "1@2"]
    refused = project.run("+sweep=s", check, "steps=4", "sweep.prune.method=halving", code=2)
    assert "halving needs train to grow, and it cannot: its rate decays." in refused


@pytest.mark.slow
def test_asha_prunes_a_chain_as_one(project):
    counting_sweep(
        project, "params: {lr: [5], steps: [3, 6]}, prune: {stage: train, metric: lr, min_step: 2, factor: 2}"
    )
    project.run("+sweep=s")
    project.write("1@3.wait", "")
    project.run("+sweep=s", "lr=5,1")
    assert project.ran() == steps(lr5=6, lr1=2)
    [verdict] = project.manifest()["pruned"]
    assert (verdict["trials"], verdict["of"]) == (["lr-1_steps-3", "lr-1_steps-6"], 2)
