"""Searches, run as a user runs them."""

import pytest

from tests.orchestrator.harness import until

TRAIN = """
ran train "$1"
if mkdir "$PROJECT/slow" 2>/dev/null; then hold slow; fi
[ -e "$PROJECT/broken" ] && [ "$3" != mended ] && exit 1
echo "{\\"score\\": $1}" > "$2/result.json"
"""
SWEEP = """
x: 0
mode: plain
sweep:
  metric: train.score
  params: {x: "interval(0, 1)"}
  search: {method: tpe, trials: 7}
stages:
  prepare: {cmd: [bash, -c, "ran prepare; hold prepare"]}
  train: {cmd: [bash, train.sh, "${x}", "${out:}", "${mode}"], needs: [prepare]}
  best: {cmd: [bash, -c, ran best, "${out:train}"], scope: sweep}
"""


@pytest.fixture
def searching(project):
    project.write("train.sh", TRAIN)
    project.sweep(SWEEP)
    return project


def states(project):
    return sorted(trial["state"] for trial in project.manifest().get("trials", ()))


def test_o5_a_free_slot_is_filled_at_once_and_suggestions_wait_for_results(searching):
    launch = searching.start("+sweep=s")
    searching.wait_held("prepare")
    until(lambda: searching.stage("prepare")["state"] == "running")
    assert len(searching.manifest()["trials"]) == 2
    searching.release("prepare")
    until(lambda: states(searching) == ["ok"] * 6 + ["running"])
    searching.release("slow")
    launch.expect(0)
    manifest = searching.manifest()
    assert searching.ran() == sorted(["best", "prepare", *(f"train {t['params']['x']}" for t in manifest["trials"])])
    assert len(searching.stage("prepare")["run_ids"]) == 7
    assert len(list(searching.root.glob("sweeps/s/trials/*/prepare"))) == 7
    assert manifest["best_run_id"] == max(manifest["trials"], key=lambda trial: trial["params"]["x"])["id"]
    assert "0 to run" in searching.run("+sweep=s")
    assert searching.manifest()["trials"] == manifest["trials"]


def test_a_killed_search_resumes_with_its_history_and_its_budget(searching):
    searching.write(
        "train.sh",
        'ran train "$1"; [ "$(grep -c train "$PROJECT/ran")" = 4 ] && hold fourth\n' + TRAIN.splitlines()[-1],
    )
    searching.release("prepare")
    launch = searching.start("+sweep=s", "sweep.search.parallel=1")
    searching.wait_held("fourth")
    launch.process.kill()
    before = searching.status()["trials"]
    assert [trial["state"] for trial in before[:3]] == ["ok"] * 3
    searching.run("rerun", "s")
    after = searching.manifest()["trials"]
    assert [trial["id"] for trial in after[:4]] == [trial["id"] for trial in before]
    assert len(searching.rows("train")) == len(after) + 1 == 8

    searching.run("+sweep=s", "sweep.search.parallel=1", "sweep.name=unbroken")
    assert [trial["params"] for trial in searching.manifest("unbroken")["trials"]] == [t["params"] for t in after]


def test_a_search_that_only_fails_stops_early_and_a_rerun_mends_its_later_trials_too(searching):
    searching.release("prepare", "slow")
    searching.write("broken", "")
    assert "stops early" in searching.run("+sweep=s", "sweep.search.trials=9", "sweep.search.parallel=1", code=1)
    assert states(searching) == ["failed"] * 5
    searching.run("rerun", "s", "mode=mended")
    assert states(searching) == ["ok"] * 9
    assert "0 to run" in searching.run("plan", "+sweep=s", "sweep.search.trials=9", "mode=mended")
    assert "0 to run" in searching.run("rerun", "s")
    assert searching.ran().count("prepare") == 1


def test_no_budget_is_spent_on_trials_that_need_a_failed_stage(searching):
    assert "has failed" in searching.run("+sweep=s", "stages.prepare.cmd=[bash,-c,'exit 1']", code=1)
    assert states(searching) == ["failed"] * 2
