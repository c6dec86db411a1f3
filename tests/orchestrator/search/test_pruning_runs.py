"""Pruning, run as a user runs it. One slot, so that trials come in the order of their axis."""

import pytest

from orchestrator.cli.main import main
from orchestrator.run.rerun import RerunRequest
from orchestrator.store.layout import Root
from tests.orchestrator.harness import until

pytestmark = pytest.mark.slow

# A trial waits at its rung for the verdict: to be stopped, or to be let go by the test.
TRAIN = """
ran train "$1"
folder=$2
trap 'touch "$folder/checkpoint"; exit 0' TERM
echo '{"step": 1, "score": null}' >> "$2/metrics.jsonl"
echo "{\\"step\\": 2, \\"score\\": $1}" >> "$2/metrics.jsonl"
[ -e "$2/checkpoint" ] || hold "$1"
echo "{\\"score\\": $1}" > "$2/result.json"
"""
SWEEP = """
x: 0
y: 0
sweep:
  metric: train.score
  params: {x: [5, 3, 7], y: [1, 2]}
  prune: {method: asha, metric: score, min_step: 2, factor: 2}
stages:
  prepare: {cmd: [bash, -c, ran prepare]}
  train: {cmd: [bash, train.sh, "${x}", "${out:}"], needs: [prepare]}
  test: {cmd: [bash, -c, "ran test ${x} ${y}"], needs: [train]}
  best: {cmd: [bash, -c, ran best, "${trials:}"], scope: sweep}
cluster: {cpus: 1, dashboard: false}
"""


@pytest.fixture
def pruning(project):
    project.write("train.sh", TRAIN)
    project.sweep(SWEEP)
    return project


def pruned(project):
    return [trial["id"] for trial in project.manifest()["trials"] if trial["state"] == "pruned"]


def test_a_trial_that_falls_behind_is_pruned_and_stays_so_until_pruning_is_turned_off(pruning):
    pruning.release("5", "7")
    assert "at step 2 its score is 3, in place 2 of 2" in pruning.run("+sweep=s")
    tests = [f"test {x} {y}" for x in (5, 7) for y in (1, 2)]
    assert pruning.ran() == ["best", "prepare", *tests, "train 3", "train 5", "train 7"]
    assert (pruning.manifest()["status"], pruned(pruning)) == ("ok", ["x-3_y-1", "x-3_y-2"])
    [row] = [row for row in pruning.rows("train") if "x-3_y-1" in row["run_ids"]]
    assert (row["returncode"], row["reason"]) == (0, "pruned")
    assert len(list(pruning.root.glob("receipts/train-*"))) == 2

    before = pruning.manifest()
    assert "0 to run" in pruning.run("+sweep=s")
    pruning.write("train.sh", TRAIN + "# edited")
    assert "0 to run" in pruning.run("rerun", "s")
    assert pruning.stage("train", "x-3_y-1") == next(s for s in before["stages"] if s["log"] == row["log"])
    assert pruning.manifest()["pruned"] == before["pruned"]
    assert [link.name for link in sorted(pruning.root.glob("sweeps/s/trials/x-3_y-1/*"))] == ["prepare", "train"]

    pruning.write("train.sh", TRAIN)
    pruning.run("+sweep=s", "sweep.prune=null")
    assert (pruned(pruning), len(pruning.manifest()["completed_run_ids"])) == ([], 6)
    assert [pruning.ran().count(f"train {x}") for x in (3, 5)] == [2, 1]


def test_one_pruned_trial_can_be_revived_and_the_others_stay_pruned(pruning, graph_of, capsys):
    pruning.sweep(SWEEP.replace("{x: [5, 3, 7], y: [1, 2]}", "{x: [5, 3, 2]}").replace("${y}", "; [ ${x} != 3 ]"))
    pruning.release("5")
    pruning.run("+sweep=s")
    pruning.run("rerun", "s", "sweep.prune=null", "--trial", "x-3", code=1)
    assert [trial["state"] for trial in pruning.manifest()["trials"]] == ["ok", "failed", "pruned"]

    def pruned_in_rerun(*overrides, force=()):
        request = RerunRequest(Root.at(str(pruning.root)), "s", list(overrides), [], list(force))
        with request.launch() as launch:
            return list(request.graph(launch).pruned)

    assert pruned_in_rerun() == ["x-2"]
    assert pruned_in_rerun("sweep.prune=null") == pruned_in_rerun(force=["prepare"]) == []
    # The verdict on x-3 is still on record, but its stage has finished since.
    assert list(graph_of(None).pruned) == ["x-2"]
    assert main(["plan", "--full", "+sweep=s"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("skip")] == ["train", "test"]
    assert lines[-1].endswith("2 to run, 4 up to date, 2 pruned.")


def test_a_shared_stage_counts_once_and_results_of_earlier_launches_count(pruning):
    pruning.release("1", "9")
    pruning.run("+sweep=s", "x=1,9", "sweep.cases=[{when:{x:9,y:[2,3,4]},skip:true}]", "y=1,2,3,4")
    # Counted once for each trial, the four that share 1 would make 5 second of six, which goes on.
    output = pruning.run(
        "+sweep=s", "x=1,9,5", "sweep.cases=[{when:{x:9,y:[2,3,4]},skip:true}]", "y=1,2,3,4", "sweep.prune.factor=3"
    )
    assert "in place 2 of 3" in output
    assert pruned(pruning) == [f"x-5_y-{y}" for y in (1, 2, 3, 4)]


def test_a_stage_that_a_live_trial_needs_goes_on_and_seeds_are_pruned_together_unless_they_failed(pruning):
    pruning.write("train.sh", '[ "$1 $3" = "2 0" ] && exit 1' + TRAIN)
    pruning.sweep(
        """
        x: 0
        seed: 0
        sweep:
          metric: train.score
          goal: min
          params: {x: [1, 2], seed: [0, 1, 2]}
          average_over: [seed]
          prune: {metric: score, min_step: 2}
        stages:
          shared: {cmd: [bash, -c, "hold shared; ran shared"], resources: {cpus: 0}}
          train: {cmd: [bash, train.sh, "${x}", "${out:}", "${seed}"]}
        cluster: {cpus: 1, dashboard: false}
        """
    )
    pruning.release("1")
    launch = pruning.start("+sweep=s")
    until(lambda: pruning.stage("train", "x-2_seed-1").get("state") == "pruned")
    assert pruning.stage("shared")["state"] == "running"
    pruning.release("shared")
    launch.expect(1)
    assert pruning.ran() == ["shared", *["train 1"] * 3, "train 2"]
    assert pruned(pruning) == ["x-2_seed-1", "x-2_seed-2"]


def test_a_search_spends_no_budget_on_a_pruned_stage_and_a_wrong_metric_is_pointed_out(pruning):
    pruning.release("7")
    pruning.run("+sweep=s", "x=7", "y=1")
    search = ["x=7,3", "y=int(interval(1,3))", "sweep.search={method:tpe,trials:6}"]
    assert "no other settings to try after 4" in pruning.run("+sweep=s", *search)
    assert (len(pruned(pruning)), len(pruning.manifest()["completed_run_ids"])) == (1, 3)
    assert "Did you mean score?" in pruning.run("+sweep=s", "x=7", "y=9", "sweep.prune.metric=scor")
