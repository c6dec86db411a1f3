"""`plan`'s estimate and its short form, from made-up records."""

import json
import platform

import pytest

from orchestrator.api import Sweep
from orchestrator.cli import operations
from orchestrator.cli.main import main
from orchestrator.run.preview_records import Span
from orchestrator.store.layout import Root
from orchestrator.store.receipts import Attempt, Receipt, write_receipt

SWEEP = """
rate: 0.1
steps: 100
cap: null
size: small
sweep:
  params: {rate: [0.1, 0.2, 0.3]}
stages:
  prepare: {cmd: [echo]}
  train:
    cmd: [echo]
    needs: [prepare]
    grows: steps
    args: {rate: "${rate}", steps: "${steps}", cap: "${cap}", size: "${size}"}
  test: {cmd: [echo], needs: [train]}
"""
SECONDS = {"prepare": 10, "train": 100, "test": 20}
# Of a capped run's 7 s, two steps took 2 s.
CAPPED = {"caps": ["cap"], "work": [{"seconds": 2, "done": 2, "uncapped": 100, "grows": "steps"}]}


@pytest.fixture
def record(project, graph_of):
    """Leaves what a launch of one trial would, had its stages taken so long. Returns the work file of `train`."""
    project.sweep(SWEEP)

    def record(seconds, *overrides, work=None, gpus=()):
        root, path = Root(project.root), None
        for name, elapsed in seconds.items():
            node = next(n for n in graph_of(None, "rate=0.5", *overrides).own_nodes() if n.spec.name == name)
            if node.finished:
                continue
            result, used = node.bound.result, list(gpus) if name == "train" else []
            node.bound.folder.mkdir(parents=True)
            about = {"elapsed_seconds": elapsed, "finished_at": elapsed, "returncode": 0, "host": platform.node()}
            attempt = Attempt("a", str(result), "s", 1, 1, ["default"], [], None, 0, gpus=used, **about)
            write_receipt(root, Receipt(attempt, node.bound.identity, {}, {}, None, "result.json"))
            if work and name == "train":
                (path := root.note(result, "work.json")).parent.mkdir(exist_ok=True)
                path.write_text(json.dumps(work))
        return path

    return record


@pytest.fixture
def said(capsys):
    def said(*words, sweep="s"):
        assert main(["plan", f"+sweep={sweep}", *words]) == 0
        return capsys.readouterr().out

    return said


def preview(*overrides):
    return operations.plan(Sweep("s", overrides))


def training_seconds(*overrides):
    return next(stage.seconds for stage in preview(*overrides).stages if stage.stage == "train")


def test_an_empty_root_has_nothing_to_go_by_and_a_row_for_each_kind_of_stage(record, said, project):
    assert said().splitlines() == [
        "Trials: rate-0.1, rate-0.2, rate-0.3",
        "stage    run  resources  why",
        "prepare  1    1 CPU      it has not run",
        "train    3    1 CPU      follows prepare",
        "test     3    1 CPU      follows train",
        "--full lists every stage, with its command.",
        "Expected time: nothing to go by, until stages like these have run in this root.",
        "s: 3 trials, 7 distinct stages: 7 to run, 0 up to date.",
    ]
    assert "run   train [rate-0.2]: follows prepare (1 CPU)\n        echo --rate 0.2 --steps 100" in said("--full")
    assert len(said(f"rate={','.join(map(str, range(30)))}").splitlines()) == 8
    assert not project.root.exists()


def test_times_on_record_are_scheduled_on_the_clusters_slots(record, said):
    record(SECONDS)
    estimate = preview().estimate
    # Two slots: the third training starts when the first ends, and its test follows it.
    assert (estimate.seconds, estimate.gpu_hours) == (Span.exactly(220), Span())
    assert (estimate.longest_path, estimate.longest_path_seconds) == (("train", "test"), Span.exactly(120))
    assert preview("cluster.cpus=3").estimate.seconds == Span.exactly(120)
    text = said()
    assert "Expected time: about 3m40s.\nLongest path: train > test, about 2m00s.\n" in text
    assert "Taken not to change a time: rate." in text
    # Nothing says how much of the time was the start.
    assert training_seconds("steps=300") == Span(100, 300, 300)
    assert preview("rate=0.5").estimate is None


def test_gpu_hours_add_up_the_cards_and_a_time_on_a_cpu_says_nothing_of_a_gpu(record, said):
    on_gpus = "cluster.gpus=2", "stages.train.resources.gpus=2"
    record(SECONDS)
    assert "Earlier runs differ too much: train (the number of GPUs)." in said(*on_gpus)
    record({"train": 1800}, "rate=0.6", *on_gpus, gpus=["0", "1"])
    assert "Expected time: about 1h30m.\nGPU hours: about 3.\n" in said(*on_gpus)


def test_a_capped_run_is_scaled_by_its_work_and_pays_its_start_once(record, said):
    path = record(SECONDS | {"train": 7}, "cap=2", work=CAPPED)
    assert training_seconds() == Span.exactly(105)
    assert training_seconds("steps=200") == Span.exactly(205)
    assert training_seconds("cap=2") == Span.exactly(7)
    assert training_seconds("cap=3") is None
    assert "Times are scaled up from a short run." in said()

    path.write_text(json.dumps(CAPPED | {"work": [{"seconds": 2, "done": 2, "uncapped": [55, 115, 295]}]}))
    assert "It takes about 2m00s (1m00s to 5m00s)." in said("--full")

    for damaged in ("{", json.dumps({"work": [{"seconds": -1, "done": 1}]}), json.dumps({"schema_version": 2})):
        path.write_text(damaged)
        assert training_seconds() is None
        assert f"{path} is not used" in said()


def test_a_real_runs_time_goes_before_a_capped_ones(record):
    record({"prepare": 1, "train": 7}, "cap=2", work=CAPPED)
    record({"train": 50})
    assert training_seconds() == Span.exactly(50)


def test_an_estimate_of_some_stages_names_the_others(record, said):
    record({"prepare": 10, "train": 100})
    assert "Expected time: about 3m20s or more, without test, for which there is nothing to go by." in said()
    assert "Earlier runs differ too much: train (size)." in said("size=large")


def test_the_short_form_has_every_warning_and_the_largest_of_like_notes(record, said, project):
    check = """
        import json, sys
        found = [{"note": f"It needs {2 ** (3 + n)} GB."} for n, _ in enumerate(json.load(sys.stdin))]
        print(json.dumps([[found[0] | {"warning": "too large"}], *([each] for each in found[1:])]))
    """
    project.write("check.py", check)
    text = said("+stages.train.check=[python,check.py]")
    assert "Warning: stages.train (in trial rate-0.1): too large" in text
    assert [line for line in text.splitlines() if "It needs" in line] == ["train [rate-0.3]: It needs 32 GB."]
