import csv
import io
import json
import shutil
from pathlib import Path

import pytest

from orchestrator.cli.summary import print_summary
from orchestrator.cli.terminal import Place, Terminal
from orchestrator.store.leaderboard import leaderboards
from orchestrator.store.manifest import write_manifest
from orchestrator.store.spending import Spending, TrialSpending, paid_by


def ranked(used, *names):
    return json.loads(used.run("results", *names, "--format", "json"))


def test_sweeps_are_ranked_together_with_seeds_averaged(used):
    rows = ranked(used, "wide", "deep")
    assert [(r["rank"], r["sweep"], r["params"], r["metric"], r["n"], r["state"]) for r in rows] == [
        (1, "deep", {"lr": 2}, 22, 1, "ok"),
        (2, "wide", {"lr": 2}, 21, 2, "ok"),
        (3, "wide", {"lr": 1}, 11, 2, "ok"),
        (None, "deep", {"lr": 3}, None, 0, "failed"),
    ]
    assert [row["spread"] for row in rows] == [None, pytest.approx(2**0.5), pytest.approx(2**0.5), None]
    assert [row["gates"]["improved"] for row in rows] == [True, True, False, None]
    assert [row["cost_usd"] for row in rows] == [1.25, 1.5, 1.5, 1]
    table = used.run("results").splitlines()
    assert table[0].split()[:9] == ["rank", "sweep", "trial", "lr", "train.score", "(max)", "spread", "n", "improved"]
    assert table[3].split()[4:9] == ["1", "11", "1.414", "2", "FAILED"]
    assert table[-1].endswith("at least $2.00.")


def test_a_row_counts_failed_attempts_and_reused_results_but_no_replaced_ones(used):
    trains = [row for row in used.status("wide")["commands"] if row["stage"] == "train"]

    def gpu_hours(wanted):
        return pytest.approx(sum(row["elapsed_seconds"] for row in trains if wanted(row)) * 0.5 / 3600, abs=1e-9)

    reused, second, first, _ = ranked(used, "wide", "deep")
    assert [row["reason"] for row in trains].count("exit") == 1
    assert second["gpu_hours"] == gpu_hours(lambda row: row["run_ids"][0] in second["trials"])
    assert first["gpu_hours"] == gpu_hours(lambda row: row["generation"] == 2)
    assert reused["gpu_hours"] == gpu_hours(lambda row: row["run_ids"] == second["trials"][1:])


def test_a_total_counts_each_attempt_once_and_nothing_that_was_reused(used, original):
    wide, deep = used.status("wide"), used.status("deep")
    failure = deep["commands"][-1]["elapsed_seconds"]
    assert paid_by([deep]) == Spending(failure, pytest.approx(failure / 7200), None)
    assert paid_by([wide, deep]).seconds == pytest.approx(sum(r["elapsed_seconds"] for r in wide["commands"]) + failure)
    spent, reused = (line for line in original.output_of_deep.splitlines() if line.startswith(("Spent", "Reusing")))
    assert ("GPU hours" in spent, "Failed attempts took" in spent, "$" in spent) == (True, True, False)
    assert reused.endswith("$1.25.")
    status = used.run("status", "wide")
    assert ("over 2 launches" in status, "Ranks go by the mean over seed" in status) == (True, True)


def test_a_failure_counts_for_the_result_that_resumed_it_whatever_ran_in_between(used):
    deep = used.status("deep")
    before, failure = TrialSpending(deep).of(["lr-3"]).seconds, deep["commands"][-1]
    success = {**failure, "reason": None, "elapsed_seconds": 100}
    deep["commands"] += [{**success, "key": "other"}, success]
    assert TrialSpending(deep).of(["lr-3"]).seconds == pytest.approx(before + 100)


def test_the_overrides_of_launches_and_reruns_are_among_the_values(used, project):
    stages = "stages: {train: {from: outputs/mine, args: {lr: '${lr}', note: '${note}'}}}"
    project.sweep("lr: 1\nnote: a\nsweep: {metric: train.score}\n" + stages)
    used.run("+sweep=s", "lr=1e-4", "note=b", "cluster.cpus=1")
    assert [row["params"] for row in ranked(used, "deep", "s")] == [
        {"lr": 2},
        {"lr": 3},
        {"lr": 0.0001, "note": "b"},
    ]
    wide = used.status("wide")
    next(stage for stage in wide["stages"] if stage["run_ids"] == ["lr-2_seed-1"])["overrides"] = ["+batch=8"]
    board = leaderboards([wide])[0]
    assert (board.differing, [row.values.get("batch") for row in board.rows]) == (["lr", "batch"], [[None, 8], None])


def test_a_lost_attempt_is_owned_up_to_and_a_running_one_counts(used):
    deep = used.status("deep")
    deep["commands"][-1].update(reason="worker_lost", elapsed_seconds=None)
    failed = next(stage for stage in deep["stages"] if stage["state"] == "failed")
    failed.update(state="running", elapsed_seconds=7200.0, cost_usd=3.0)
    assert paid_by([deep]) == Spending(7200, 1, 3, untimed=1)
    trial = TrialSpending(deep).of(["lr-3"])
    assert (trial.gpu_hours, trial.cost_usd, trial.untimed) == (1, 4, 1)
    write_manifest(used.root.sweep("deep"), deep)
    assert " 2h00m+ " in used.run("results", "deep")


def test_pruned_trials_have_a_line_of_their_own_and_are_not_left_to_finish(used, capsys):
    deep = used.status("deep")
    assert "To finish it" in used.run("status", "deep")
    failed = next(stage for stage in deep["stages"] if stage["state"] == "failed")
    failed["state"] = deep["trials"][1]["state"] = "pruned"
    deep["stages"].append({**failed, "stage": "evaluate", "state": "cancelled"})
    print_summary(Terminal(), deep, Place(used.root.folder, "deep", used.folder))
    printed = capsys.readouterr().out
    assert ("Pruned 1 of 2 trials." in printed, "To finish it" in printed) == (True, False)
    assert [(row.rank, row.state) for row in leaderboards([deep])[0].rows] == [(1, "ok"), (None, "pruned")]


@pytest.mark.parametrize(("change", "best"), [("sweep.goal=min", 22), ("sweep.metric=train.cost_usd", 0.25)])
def test_sweeps_that_measure_different_things_are_ranked_apart(used, change, best):
    used.run("+sweep=deep", "lr=2", change)
    rows = ranked(used, "wide", "deep")
    assert [(row["sweep"], row["rank"], row["metric"]) for row in rows] == [
        ("wide", 1, 21),
        ("wide", 2, 11),
        ("deep", 1, best),
    ]
    assert "ranked apart" in used.errors


def test_a_tie_is_said_and_a_narrow_terminal_keeps_the_values_whole(used, project, monkeypatch):
    project.write("model/result.json", '{"score": 0.5}')
    project.sweep("lr: 1\nstages: {a: {from: model}}\nsweep: {metric: a.score, params: {lr: [0.0001, 0.0002]}}")
    assert "The first 2 are tied" in used.run("+sweep=s")
    assert "tied" not in used.run("results", "wide")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "62")
    table = used.run("results", "s")
    assert (" 0.0001 " in table, "lr-0" in table, "The first 2 are tied" in table) == (True, False, True)


def test_users_text_stays_text_in_a_spreadsheet_and_a_terminal(used, project):
    values = ["=1+1", "+a", "-a", "@a", " =a", "\uff1da", 'a,"b"\r=c', "a;=1", "a\t=1", "[red]\x1b[2J", -1.5, [1, 2]]
    sweep = {"note": None, "sweep": {"params": {"note": values}}, "stages": {"a": {"from": "outputs/mine"}}}
    project.write("sweeps/s.yaml", json.dumps(sweep))
    used.run("+sweep=s")
    text = used.run("results", "s", "--format", "csv")
    assert (',"a;=1",' in text, ',"a\t=1",' in text, ",-1.5," in text) == (True, True, True)
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [row["params.note"] for row in rows] == [*(f"'{v}" for v in values[:6]), *values[6:10], "-1.5", "[1, 2]"]
    assert [row["params"]["note"] for row in ranked(used, "s")] == values
    table = used.run("results", "s")
    assert ("[red]" in table, "\x1b" in table) == (True, False)


def test_a_manifest_of_the_first_format_has_results(used):
    shutil.copytree(Path(__file__).parent / "format_1/outputs", used.folder / "old", symlinks=True)
    path = used.folder / "old/sweeps/old/status.json"
    path.write_text(path.read_text().replace("/tmp/project/outputs", str(used.folder / "old")))
    rows = ranked(used, "--root", "old")
    assert [(row["trials"], row["seconds"], row["cost_usd"]) for row in rows] == [
        (["lr-0.2"], 0.03, None),
        (["lr-0.1"], 0.023, None),
    ]
    assert "Did you mean wide?" in used.run("results", "wid", code=2)
    assert "is a path" in used.run("results", used.folder / "old/sweeps/old", code=2)
    assert ranked(used, "wide", "wide/") == ranked(used, "wide")
