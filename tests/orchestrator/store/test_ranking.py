"""Who wins and whose gates count, in sweeps whose results are read from folders, so that none needs Ray."""

import json
import sys

import pytest

from orchestrator.cli.main import main
from orchestrator.store.metrics import mean_of, spread_of
from orchestrator.store.ranking import shared_places

STAGES = "{fit: {from: 'made/${way}${seed}'}}"
NAN = float("nan")


@pytest.fixture
def run(project, monkeypatch, capsys):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*words, code=0):
        assert main(list(words)) == code, capsys.readouterr()
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def launch(project, run):
    """Takes each setting's results, one for each seed."""

    def launch(results, *overrides, code=0):
        for name, seeds in results.items():
            for seed, result in enumerate(seeds):
                project.write(f"made/{name}{seed}/result.json", json.dumps(result))
        params = {"way": list(results), "seed": list(range(len(seeds)))}
        sweep = {"metric": "fit.score", "average_over": ["seed"], "params": params}
        project.sweep(f"way: a\nseed: 0\nsweep: {json.dumps(sweep)}\nstages: {STAGES}")
        return run("+sweep=s", *overrides, code=code)

    return launch


def scores(*values, **more):
    return [{"score": value, **more} for value in values]


def rows(run):
    return json.loads(run("results", "s", "--format", "json"))


def page(project):
    return (project.root / "sweeps/s/report.html").read_text()


def test_a_group_that_lacks_a_seed_is_marked_ranks_last_and_passes_no_gate(project, launch, run):
    results = {"wild": [*scores(0.7, improved=True), *scores(NAN)], "calm": scores(0.4, 0.5, improved=True)}
    said = launch(results, "sweep.require=[improved]", code=1)
    assert "nothing measured it in way-wild_seed-1" in said
    assert project.manifest()["best_run_id"] == "way-calm_seed-1"
    assert [(r["params"], r["missing"], r["gates"]["improved"]) for r in rows(run)] == [
        ({"way": "calm"}, 0, True),
        ({"way": "wild"}, 1, None),
    ]
    for shown in (said, run("results", "s"), page(project)):
        assert "incomplete: 1 of 2 missing" in shown
    launch(results, "sweep.require=[improved]", "sweep.require_of=best")


def test_ties_share_the_rank_that_is_shown_and_not_the_stored_one(project, launch, run):
    said = launch({"a": scores(0.1, 0.2), "b": scores(0.15, 0.15), "c": scores(0, 0.1)})
    assert [line.split()[0] for line in said.splitlines() if line[:1].isdigit()] == list("111133")
    assert [(row["rank"], row["place"]) for row in rows(run)] == [(1, 1), (2, 1), (3, 3)]
    assert [trial["rank"] for trial in project.manifest()["trials"]] == [1, 1, 2, 2, 3, 3]
    assert shared_places([(0, 5), (1, 5), (2, 5), (1, 4.99999999)]) == [1, 2, 2, 4]


def test_the_largest_floats_have_a_mean(launch, run):
    most = sys.float_info.max
    assert "not written" not in launch({"a": scores(most, -most), "b": scores(most, most)})
    assert [(row["metric"], row["spread"]) for row in rows(run)] == [(most, 0), (0, None)]
    assert (mean_of([int(most)] * 2), spread_of([int(most), -int(most)])) == (most, None)


@pytest.mark.parametrize(("whose", "goal", "code"), [("all", "max", 1), ("best", "max", 0), ("best", "min", 1)])
def test_require_of_says_whose_gates_decide_and_each_failure_is_said_once(project, launch, whose, goal, code):
    bad = scores(1, improved=False, safe=False, failures=["it fell over"])
    settings = ["sweep.require=[improved,safe]", f"sweep.require_of={whose}", f"sweep.goal={goal}"]
    said = launch({"bad": bad, "good": scores(2, improved=True, safe=True)}, *settings, code=code)
    assert (said.count("it fell over"), "GATE FAILED" in said) == (1, bool(code))
    assert said.index(f"Best: way-{'good' if goal == 'max' else 'bad'}") < said.index("rank ")
    manifest = project.manifest()
    assert (manifest["required_gates"]["safe"], manifest["deciding_gates"]["safe"]) == (False, not code)


def test_the_best_trial_must_measure_the_gate_itself_and_needs_a_metric(launch):
    results, settings = {"a": scores(2), "b": scores(1, safe=True)}, ["sweep.require=[safe]", "sweep.require_of=best"]
    assert "nothing measured it in the best trial" in launch(results, *settings, code=1)
    assert "best needs sweep.metric" in launch(results, *settings, "sweep.metric=null", code=2)
    assert "sweep.require_of" in launch(results, "sweep.require_of=most", code=2)


@pytest.mark.parametrize("colour", ["", "1"])
def test_a_users_text_never_steers_the_terminal(launch, run, monkeypatch, colour):
    if colour:
        monkeypatch.setenv("FORCE_COLOR", colour)
    odd = "\x1b]0;x\x07\x9b2J\r\u202e"
    told = {name: [f"{odd}\ud800\nforged"] for name in ("failures", "alerts", "highlights")}
    results = {f"a{odd}": scores(2, improved=False, **told), "b": scores(1, improved=False, **told)}
    for said in (launch(results), run("status", "s"), run("results", "s"), run("plan", "+sweep=s")):
        assert [part for part in ("\x1b]", "\x07", "\x9b", "\u202e", "\nforged") if part in said] == []
    assert r"\x1b]0;x\x07\x9b2J\r\u202e\ud800\nforged" in run("status", "s")
