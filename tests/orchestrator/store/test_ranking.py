"""Who wins and whose gates count, in sweeps whose results are read from folders, so that none needs Ray."""

import json
import sys

import pytest

from benchmarks.lead_coverage import simulate
from orchestrator.cli.main import main
from orchestrator.store.metrics import mean_of, spread_of
from orchestrator.store.paired import paired_difference
from orchestrator.store.predictions import scores_behind
from orchestrator.store.ranking import shared_places
from workers.evaluation.metrics import split_metrics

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


def save(project, name, rows):
    project.write(name, "".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def examine(project, launch):
    """Takes, for each setting and seed, how many of 100 problems it gets right: always the easiest."""

    def examine(right, *overrides):
        for name, seeds in right.items():
            for seed, count in enumerate(seeds):
                answers = [{"id": n, "correct": n < count} for n in range(100)]
                save(project, f"made/{name}{seed}/predictions/validation.jsonl", answers[:: -1 if name == "a" else 1])
        return launch({name: scores(*(n / 100 for n in seeds)) for name, seeds in right.items()}, *overrides)

    return examine


def verdicts(project):
    return [rival["verdict"] for rival in project.manifest()["lead"]["rivals"]]


def test_the_summary_and_the_report_name_the_trials_that_cannot_be_told_from_the_winner(project, examine, run):
    said = examine({"a": [60], "b": [58], "c": [56], "d": [50]})
    assert verdicts(project) == ["close", "close", "behind"]
    for shown in (said, run("status", "s"), page(project)):
        assert "not surely ahead of the runner-up, way-b_seed-0: it leads by 0.02 " in shown
        assert "Cannot be told from the winner: way-b_seed-0, way-c_seed-0." in shown
    moved = (project.folder / "outputs").rename(project.folder / "moved")
    assert "not surely ahead" in run("status", "s", "--root", str(moved))


@pytest.mark.parametrize(
    ("seeds", "goal", "verdict"),
    [([60, 61, 59], "max", "behind"), ([60, 61, 59], "min", "behind"), ([45, 60, 75], "max", "close")],
)
def test_a_lead_is_sure_only_beyond_the_spread_over_seeds(project, examine, seeds, goal, verdict):
    said = examine({"a": seeds, "b": [50, 49, 51]}, f"sweep.goal={goal}")
    assert (verdicts(project), "winner is surely ahead" in said) == ([verdict], verdict == "behind")
    assert project.manifest()["lead"]["rivals"][0]["lead"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("answers", "why"),
    [
        (None, "fit saved no figure for each problem"),
        ([{"id": n, "correct": False} for n in range(50)], "no figure in the predictions/ of fit has score as its"),
        ([{"id": f"other {n}", "correct": n % 2} for n in range(50)], "they have too few problems in common"),
    ],
)
def test_without_figures_behind_the_metric_the_lead_is_unknown(project, launch, answers, why):
    if answers:
        save(project, "made/a0/predictions/test.jsonl", [{"id": n, "correct": True} for n in range(50)])
        save(project, "made/b0/predictions/test.jsonl", answers)
    for shown in (launch({"a": scores(1), "b": scores(0.5)}), page(project)):
        assert f"is unknown: {why}" in shown


@pytest.mark.parametrize(
    ("key", "metric", "found"),
    [
        ("validation_accuracy", 2 / 3, ("validation", "correct")),
        ("validation_accuracy", 66.7, ("validation", "correct")),
        ("validation_accuracy", 1 / 3, None),
        ("accuracy", 0.333, ("test", "correct")),
        ("validation_loss", 2.5, ("validation", "loss")),
        ("validation_bleu", 1, ("validation", "bleu")),
        ("validation_sampled_accuracy", 0.25, ("sampled/validation", "correct")),
    ],
)
def test_the_figures_are_those_whose_mean_is_the_metric(project, key, metric, found):
    own = [{"id": n, "correct": n > 0, "loss": n + 1, "tokens": 4 if n == 2 else 1, "bleu": n} for n in range(3)]
    save(project, "predictions/validation.jsonl", [*own, [], {"id": 9, "correct": None, "loss": NAN}])
    save(project, "predictions/test.jsonl", [{"id": n, "correct": n == 0} for n in range(3)])
    save(project, "predictions/sampled/validation.jsonl", [{"id": n // 2, "correct": n == 0} for n in range(4)])
    figures = scores_behind(project.folder, key, metric)
    assert (figures and figures[1:]) == (found and (f"predictions/{found[0]}.jsonl", found[1]))


@pytest.mark.parametrize("name", ["accuracy", "mean_reward", "loss"])
def test_what_the_built_in_evaluation_reports_is_found_in_what_it_saves(project, name):
    saved = [{"id": str(n), "tokens": n + 1, "too_long": False} for n in range(7)]
    for n, row in enumerate(saved[1:]):
        reply = {"reply": "", "correct": n > 3, "reward": n / 7, "valid": True, "truncated": False}
        row.update({"loss": n / 3} if name == "loss" else reply)
    save(project, "predictions/validation.jsonl", saved)
    assert len(scores_behind(project.folder, f"validation_{name}", split_metrics(saved)[name]).by_problem) == 6


@pytest.mark.parametrize("case", [(40, 1, 0), (40, 2, 0.5)])
def test_the_interval_covers_the_true_difference(case):
    assert simulate(*case, gap=0.5, sweeps=400)[0] >= 0.94
    assert simulate(*case, gap=0, sweeps=400)[1] <= 0.05


def test_a_handful_of_problems_makes_nothing_sure():
    assert [paired_difference([[1] * n], [[0] * n]).is_sure for n in (2, 5, 6)] == [False, False, True]


def test_a_dry_run_ranks_after_real_trials_whatever_its_score(project, run):
    for budget, score in (("smoke", 1), ("full", 0.5)):
        project.write(f"made/{budget}/result.json", json.dumps({"score": score}))
    sweep = "sweep: {metric: fit.score, params: {budget: [smoke, full]}}"
    project.sweep(f"defaults: [/budget: full, _self_]\n{sweep}\nstages: {{fit: {{from: 'made/${{budget.name}}'}}}}")
    assert "Best: budget-full" in run("+sweep=s")
    assert [row["metric"] for row in rows(run)] == [0.5, 1]
