"""Searches, run as a user runs them."""

import pytest

from orchestrator.errors import UsageError
from orchestrator.run.rerun import RerunRequest
from orchestrator.store.layout import Root
from tests.orchestrator.harness import until

pytestmark = pytest.mark.slow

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


def test_o5_a_free_slot_is_filled_at_once_and_suggestions_wait_for_results(searching, graph_of):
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
    assert manifest["search"] == {"method": "tpe", "budget": 7, "used": 7, "failure": None}

    def notices(*overrides):
        return " ".join(graph_of(None, *overrides).plan.notices)

    assert notices() == ""
    assert "Earlier trials run again (7)" in notices("mode=other")
    assert "tried 7 settings, and the budget holds only the first 3" in notices("sweep.search.trials=3")
    tried = f"x={','.join(str(trial['params']['x']) for trial in manifest['trials'])}"
    assert notices(tried, "sweep.search.trials=9") == "The search has no other settings to try after 7."
    assert graph_of(None, tried, "sweep.search.trials=9").to_run() == []
    with pytest.raises(UsageError, match="would change the sweep's axes"):
        RerunRequest(Root.at(str(searching.root)), "s", ["sweep.average_over=[x]"], [], [])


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


def test_quick_failures_do_not_end_a_search_whose_first_success_is_still_running(searching):
    searching.write("train.sh", TRAIN.replace("hold slow;", 'hold slow; rm "$PROJECT/broken";'))
    searching.write("broken", "")
    searching.release("prepare")
    launch = searching.start("+sweep=s")
    until(lambda: states(searching) == ["failed"] * 5 + ["running"])
    searching.release("slow")
    assert "stops early" not in launch.expect(1)
    assert states(searching) == ["failed"] * 5 + ["ok"] * 2


def test_a_search_that_can_learn_nothing_fails_and_says_why(searching):
    searching.release("prepare", "slow")
    output = searching.run(
        "+sweep=s", "sweep.metric=train.scor", "stages.best.enabled=false", "sweep.search.parallel=1", code=1
    )
    assert "given no train.scor" in searching.manifest()["search"]["failure"]
    assert "Did you mean score?" in output
    assert "tpe search: 5 of 7 settings, stopped early" in output


def test_a_search_that_is_cancelled_between_two_trials_is_not_called_done(searching):
    # It passes the first trial and the interval's two ends, and refuses whatever comes later.
    searching.write("check.sh", 'mkdir checked && echo "[[],[],[]]" || { hold check; exit 1; }')
    searching.release("prepare", "slow")
    overrides = ["stages.train.check=[bash,check.sh]", "stages.best.enabled=false", "sweep.search.parallel=1"]
    launch = searching.start("+sweep=s", *overrides)
    searching.wait_held("check")
    launch.process.terminate()
    searching.release("check")
    assert "stops early" not in launch.expect(130)
    assert (searching.manifest()["status"], states(searching)) == ("cancelled", ["ok"])


def test_no_budget_is_spent_on_trials_that_need_a_failed_stage(searching):
    assert "has failed" in searching.run("+sweep=s", "stages.prepare.cmd=[bash,-c,'exit 1']", code=1)
    assert states(searching) == ["failed"] * 2
