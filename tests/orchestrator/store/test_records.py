import json

import pytest

from orchestrator.errors import UsageError
from orchestrator.store.documents import read_document
from orchestrator.store.gates import gate
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.ranking import best_trial, ranked_trials
from orchestrator.store.receipts import Attempt, Receipt, fence, read_verdict, write_receipt

RESULT = ResultId("my-stage", "0123abcd", 2)
RECEIPT = Receipt(Attempt("id", str(RESULT), "s", 1, 1, ["default"], ["true"], None, 0.0), {}, {}, {}, None, "")


def test_a_fenced_attempt_cannot_succeed(tmp_path):
    fence(Root(tmp_path), RESULT)
    assert not write_receipt(Root(tmp_path), RECEIPT)
    assert read_verdict(Root(tmp_path), RESULT) == "fenced"


def test_a_fence_cannot_undo_a_success(tmp_path):
    assert write_receipt(Root(tmp_path), RECEIPT)
    fence(Root(tmp_path), RESULT)
    assert read_verdict(Root(tmp_path), RESULT) == RECEIPT


def test_a_file_of_a_newer_release_is_refused_not_misread(tmp_path):
    (tmp_path / "file").write_text(json.dumps({"schema_version": 99}))
    with pytest.raises(UsageError, match="newer release"):
        read_document(tmp_path / "file")


def entry(trial, state="ok", **figures):
    return {"stage": "eval", "scope": "trial", "run_ids": [trial], "state": state, "figures": figures}


@pytest.mark.parametrize(
    ("goal", "average_over", "ranks", "best"),
    [("max", [], [1, 4, 3, 2], "a0"), ("min", [], [4, 1, 2, 3], "a1"), ("max", ["seed"], [2, 2, 1, 1], "b1")],
)
def test_trials_are_ranked_alone_or_by_the_mean_over_seeds(goal, average_over, ranks, best):
    scores = {"a0": 0.9, "a1": 0.1, "b0": 0.6, "b1": 0.7}
    trials = [{"id": name, "params": {"lr": name[0], "seed": name[1]}} for name in scores]
    header = {"trials": trials, "metric": "eval.scores.f1", "goal": goal, "average_over": average_over}
    ranked = ranked_trials(header, [entry(name, scores={"f1": score}) for name, score in scores.items()])
    assert [trial["rank"] for trial in ranked] == ranks
    assert best_trial(header, ranked)["id"] == best


@pytest.mark.parametrize(
    ("values", "verdict"),
    [([True, True], True), ([True, None], True), ([True, False], False), ([None, None], None), (["yes", True], False)],
)
def test_a_gate_holds_only_if_it_holds_wherever_a_completed_trial_measured_it(values, verdict):
    entries = [entry("a", improved=values[0]), entry("b", improved=values[1]), entry("unfinished", improved=False)]
    assert gate("improved", entries, {"a", "b"}) is verdict
