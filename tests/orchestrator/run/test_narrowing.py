"""Narrowing a launch chooses what runs, and forgets no trial."""

import json
import sqlite3

import pytest

pytestmark = pytest.mark.slow

SWEEP = """
lr: 1
seed: 0
epochs: 1
sweep: {metric: train.score, params: {lr: [1, 3, 2]}}
stages:
  prepare: {cmd: ["true"]}
  train: {cmd: [bash, train.sh, "${out:}", "${lr}", "${seed}", "${epochs}"], needs: [prepare]}
  promote: {cmd: [bash, -c, "ran promote; cp $0/result.json best.json", "${out:train}"],
    scope: sweep, outputs: [best.json]}
"""


@pytest.fixture
def swept(project):
    project.write("train.sh", '[ $2$3 = 31 ] && exit 1; echo "{\\"score\\": $(($2 * $4))}" > $1/result.json')
    project.sweep(SWEEP)
    return project


def ranking(project):
    rows = json.loads(project.run("results", "s", "--format", "json"))
    return [(row["trials"][0], row["launch"]) for row in rows]


def best(project):
    return json.loads((project.folder / "best.json").read_text())["score"]


def test_results_the_report_and_sweep_stages_cover_earlier_trials_and_the_manifests_keys_do_not(swept):
    swept.run("+sweep=s")
    output = swept.run("+sweep=s", "lr=1")
    assert "1 trial, 3 distinct stages: 0 to run" in output
    assert "Best: lr-3" in output
    assert swept.ran() == ["promote"]

    swept.run("+sweep=s", "lr=0")
    swept.run("gc", "--yes")
    swept.run("rerun", "s")
    assert (ranking(swept), best(swept)) == ([("lr-3", 1), ("lr-2", 1), ("lr-1", 1), ("lr-0", 3)], 3)
    manifest = swept.status()
    assert (manifest["completed_run_ids"], manifest["best_run_id"]) == (["lr-0"], "lr-0")
    assert [stage["run_ids"] for stage in manifest["stages"] if stage["scope"] == "trial"] == [["lr-0"]] * 2
    assert manifest["whole_sweep"]["best_run_id"] == "lr-3"
    assert "lr-3" in (swept.root / "sweeps/s/report.html").read_text()
    assert (swept.root / "sweeps/s/trials/lr-2/train/result.json").exists()
    with sqlite3.connect(swept.root / "orchestrator.db") as database:
        assert database.execute("select trial from trial_results where rank = 1").fetchall() == [("lr-3",)]

    swept.run("gc", "--yes", "--dropped")
    assert ranking(swept) == [("lr-3", 1), ("lr-0", 3)]


def test_results_that_do_not_hold_are_left_out_aloud_and_come_back(swept):
    swept.run("+sweep=s")
    assert "Earlier results of lr-3 and 1 more do not hold" in swept.run("+sweep=s", "lr=1", "epochs=2")
    assert ranking(swept) == [("lr-1", 2)]
    swept.run("+sweep=s", "lr=1")
    assert (len(ranking(swept)), best(swept), len(swept.rows("train"))) == (3, 3, 4)
    swept.sweep(SWEEP.replace("params:", "cases: [{when: {lr: 3}, skip: true}], params:"))
    swept.run("+sweep=s", "lr=1")
    assert best(swept) == 2


def test_an_axis_of_the_command_line_is_not_forgotten(swept):
    swept.run("+sweep=s", "lr=1", "epochs=1,5")
    swept.run("+sweep=s", "lr=2")
    assert ([name for name, _ in ranking(swept)], best(swept)) == (["lr-1_epochs-5", "lr-2", "lr-1_epochs-1"], 5)
    swept.run("+sweep=s", "lr=1", "epochs=1")
    assert [name for name, _ in ranking(swept)] == ["lr-1_epochs-5", "lr-2", "lr-1"]
    assert "report was not written" not in swept.run("rerun", "s")


def test_narrowing_hides_no_failed_seed_and_does_not_fail_for_it(swept):
    swept.sweep(SWEEP.replace("params: {", "average_over: [seed], params: {seed: [0, 1], "))
    swept.run("+sweep=s", code=1)
    swept.run("+sweep=s", "seed=0", "lr=1")
    rows = json.loads(swept.run("results", "s", "--format", "json"))
    assert [(row["params"]["lr"], row["missing"]) for row in rows] == [(2, 0), (1, 0), (3, 1)]
    assert (best(swept), swept.manifest()["status"]) == (2, "ok")


@pytest.mark.slow
def test_a_look_at_one_seed_ranks_after_whole_groups_and_one_more_seed_spoils_none(swept):
    swept.sweep(SWEEP.replace("params: {", "average_over: [seed], params: {seed: [0, 2], "))
    swept.run("+sweep=s", "lr=1,2")
    swept.run("+sweep=s", "lr=1", "seed=4")
    assert "incomplete: 1 of 2 missing" in swept.run("+sweep=s", "lr=9", "seed=0")
    rows = json.loads(swept.run("results", "s", "--format", "json"))
    assert [(row["params"]["lr"], row["n"], row["missing"]) for row in rows] == [(2, 2, 0), (1, 3, 0), (9, 1, 1)]
    assert best(swept) == 2


@pytest.mark.parametrize("whose", ["all", "best"])
@pytest.mark.slow
def test_narrowing_does_not_pass_a_gate_that_the_winner_fails(swept, whose):
    swept.write(
        "train.sh", """[ $2 = 3 ] && s=false; echo "{\\"score\\": $2, \\"safe\\": ${s:-true}}" > $1/result.json"""
    )
    swept.sweep(SWEEP.replace("params:", f"require: [safe], require_of: {whose}, params:"))
    swept.run("+sweep=s", code=1)
    assert "GATE FAILED: safe (required)" in swept.run("+sweep=s", "lr=1", code=1)
    assert (swept.status()["required_gates"], swept.status()["deciding_gates"]) == ({"safe": True}, {"safe": False})
    assert "Gate safe: passed" in swept.run("+sweep=s", "lr=4")
