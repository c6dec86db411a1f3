"""`results --metric`, `diff`, and all figures in the CSV and the database."""

import csv
import io
import json
import shutil

import pytest

from orchestrator.store.arguments import stage_changes
from orchestrator.store.database import ensure_database
from orchestrator.store.layout import Root
from tests.orchestrator.harness import REPOSITORY
from tests.orchestrator.store.conftest import STORED, Used
from tests.orchestrator.store.test_database import query

RIGHT = {1: range(2), 2: range(1, 20)}


@pytest.fixture
def stored(project, monkeypatch, capsys):
    shutil.copytree(STORED, project.folder, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    return Used(None, project.folder, capsys)


@pytest.fixture
def made(stored, project):
    """`s` takes two trials' results from folders. The second is more accurate and slower."""
    for n, right in RIGHT.items():
        result = {"accuracy": len(right) / 20, "speed": {"tokens": 100 / n}, "range": [n, 9], "fits": n == 1}
        result |= {"note": "text", "losses": [0.5] * 101, "by_class": {f"class {c}": n for c in range(500)}}
        project.write(f"run{n}/result.json", json.dumps(result | ({"=extra": 5} if n == 2 else {})))
        rows = ({"id": i, "prompt": f"q{i}", "reply": f"[red]\x1b[2J{n}", "correct": i in right} for i in range(20))
        project.write(f"run{n}/predictions/test.jsonl", "".join(json.dumps(row) + "\n" for row in rows) + '{"id": 2')
    project.sweep("n: 1\nsweep: {metric: a.accuracy, params: {n: [1, 2]}}\nstages: {a: {from: 'run${n}'}}")
    stored.run("+sweep=s")
    return stored


def test_any_figure_can_be_added_or_rank_and_the_csv_and_the_database_have_all(made):
    def order(*words):
        return [(row["trials"], row["metric"]) for row in json.loads(made.run("results", "s", "--format=json", *words))]

    assert order("--metric", "a.speed.tokens") == [(["n-2"], 0.95), (["n-1"], 0.1)]
    assert order("--metric", "a.speed.tokens", "--goal", "max") == [(["n-1"], 100), (["n-2"], 50)]
    assert order("--metric", "a.=extra", "--goal", "min") == [(["n-2"], 5), (["n-1"], None)]
    assert made.status("s")["best_run_id"] == "n-2"
    header, first, *_ = made.run("results", "s", "--metric", "a.fits", "--metric", "a.range.0").splitlines()
    assert (header.split()[5:7], first.split()[3:6]) == (["a.fits", "a.range.0"], ["0.95", "false", "2"])

    best, other = csv.DictReader(io.StringIO(made.run("results", "s", "--format", "csv")))
    figures = {name.removeprefix("figures.a."): value for name, value in best.items() if name.startswith("figures.")}
    wanted = {"accuracy": 0.95, "speed.tokens": 50, "range.0": 2, "range.1": 9, "fits": False, "=extra": 5}
    wanted |= {f"by_class.class {c}": 2 for c in range(500)}
    assert {name: json.loads(value) for name, value in figures.items()} == wanted
    assert other["figures.a.=extra"] == ""
    assert dict(query(made.root, "select name, value from trial_figures where trial = 'n-2'")) == wanted

    for words, hint in {
        "--metric a.acuracy": "Did you mean a.accuracy?",
        "--metric tokens": "Did you mean a.speed.tokens?",
        "--metric a.note": "only text",
        "--metric a.losses": "a list of over 100",
        "--goal max": "Add one",
    }.items():
        assert hint in made.run("results", "s", *words.split(), code=2)


def test_diff_shows_settings_figures_and_answers_that_went_each_way(made):
    text = made.run("diff", "s", "n-1", "1")
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[:2] == ["A: n-1 (rank 2)", "B: n-2 (rank 1)"]
    assert {"n 1 2", "a.accuracy 0.1 0.95 +0.85", "a.fits true false", "Only B has a.=extra."} <= set(lines)
    assert "Only A is right on 1, only B on 18, both on 1, neither on 0." in text
    assert ("more than chance" in text, "Skipped 1 line of B's" in text) == (True, True)
    assert [line for line in lines if line.startswith(">")] == ["> q0", "> q2", "> q3"]
    assert ("a.range.1" in text, "\x1b" in text, "[red]" in text, len(lines) <= 40) == (False, False, True, True)
    for words, hint in {"n-1 2": "one trial", "1 3": "from 1 to 2", "1 n-*": "matches 2", "1 n1": "mean n-1?"}.items():
        assert hint in made.run("diff", "s", *words.split(), code=2)


def test_a_released_root_gets_all_figures_with_seeds_averaged(stored):
    ensure_database(stored.root)
    scores = query(stored.root, "select value from trial_figures where stage = 'train' and name = 'score' order by 1")
    assert scores == [(10,), (12,), (20,), (22,)]
    rows = json.loads(stored.run("results", "wide", "--format", "json"))
    assert [row["figures"]["train.score"] for row in rows] == [21, 11]
    assert "21 ± 1.414" in stored.run("results", "wide", "--metric", "train.improved", "--goal", "min")
    assert "no stage of both saved a file in predictions/" in stored.run("diff", "wide", "1", "2")


def test_a_released_pipelines_figures_can_rank(stored):
    shutil.copytree(REPOSITORY / "tests/released/rehearsal/outputs", "old", symlinks=True)
    (row, *_) = json.loads(stored.run("results", "--root", "old", "--format", "json"))
    assert row["figures"][row["metric_name"]] == row["metric"]
    assert len(query(Root.at("old"), "select distinct stage from trial_figures")) > 3


def test_a_trainers_state_gives_the_database_curves_and_no_figure_for_each_step(stored, project):
    history = [{"step": step, "loss": 1 / step, "padding": "x" * 2000} for step in (1, 2, 4)]
    project.write("run/trainer_state.json", json.dumps({"global_step": 4, "max_steps": 4, "log_history": history}))
    project.sweep("sweep: {metric: a.loss}\nstages: {a: {from: run}}")
    stored.run("+sweep=s")
    assert query(stored.root, "select value from trial_metrics where sweep = 's' and name = 'loss'") == [
        (1,),
        (0.5,),
        (0.25,),
    ]
    figures = dict(query(stored.root, "select name, value from trial_figures where sweep = 's'"))
    assert (figures["loss"], [name for name in figures if "log_history" in name]) == (0.25, [])


def test_commands_are_compared_by_flag_whatever_their_folders(tmp_path):
    def stages(key, *words):
        args = ["python", "t.py", "--out", f"/root/stages/t-{key * 16}", *words]
        return {"t": {"stage": "t", "key": key * 16, "generation": 1, "state": "ok", "args": args}}

    first = stages("a", "--lr", "1", "--no-fast", "--lora", '{"r": 4, "alpha": 8}', "depth=2")
    second = stages("b", "--fast", "--lr=1", "--lora", '{"r": 8, "alpha": 8}', "depth=2", "--more", "-3")
    changes, unknown = stage_changes(Root(tmp_path), first, second)
    assert [change[1:] for change in changes] == [("fast", "false", "true"), ("lora.r", "4", "8"), ("more", None, "-3")]
    assert unknown == []
