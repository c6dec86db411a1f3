import json

import pytest

from orchestrator.plan.settings import PruneSettings
from orchestrator.run.adaptive.pruning import Curve, is_promoted


@pytest.fixture
def curve(tmp_path):
    return Curve(tmp_path / "metrics.jsonl", PruneSettings(stage="train", metric="score", min_step=2, factor=3))


def write(curve, *points, mode="a"):
    with curve.path.open(mode) as file:
        file.writelines(json.dumps({"step": step, "score": score}) + "\n" for step, score in points)
    return curve.read()


@pytest.mark.parametrize(
    ("score", "others", "expected"),
    [
        (0, [], True),
        (1, [2], False),
        (2, [2, 2], True),
        (2, [1, 3], False),
        (2, [0, 1, 3], True),
        (1, [0, 2, 3], False),
    ],
)
def test_the_best_third_go_on(score, others, expected):
    assert is_promoted(score, others, 3) is expected


def test_a_rung_takes_the_first_number_at_or_after_it(curve):
    assert curve.read() == []
    assert write(curve, (1, 0.1), (2, None), (3, float("nan")), (4, "high")) == []
    assert write(curve, (5, 0.5), (6, 0.6), (7, 0.7)) == [2, 6]
    assert write(curve, (60, 0.9)) == [54]
    assert curve.at_rung == {2: 0.5, 6: 0.6, 54: 0.9}


def test_a_row_counts_once_it_is_whole(curve):
    curve.path.write_text('not json\n{"step": 2, "score": 0.')
    assert curve.read() == []
    with curve.path.open("a") as file:
        file.write("25}\r\n")
    assert (curve.read(), curve.at_rung) == ([2], {2: 0.25})


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_stage_that_goes_back_to_a_checkpoint_is_not_judged_twice_on_one_value(curve, mode):
    write(curve, (2, 0.2), (6, 0.6), (7, 0.7))
    assert write(curve, (2, 0.2), (3, 0.3), mode=mode) == []
    assert curve.at_rung == {2: 0.2}
    assert write(curve, (6, 0.65)) == [6]


@pytest.mark.parametrize("mode", ["a", "w"])
def test_another_runs_rows_at_a_fixed_path_do_not_count(curve, mode):
    curve.path.write_text('{"step": 6, "score": 0.01}\n')
    curve.skip_present_rows()
    assert curve.read() == []
    assert write(curve, (0, None), mode=mode) == []
    assert (write(curve, (3, 0.5)), curve.at_rung) == ([2], {2: 0.5})


def test_a_stage_is_over_at_its_total_steps_even_if_only_other_rows_name_them(curve):
    curve.path.write_text('{"step": 5, "total_steps": 6, "loss": 1}\n')
    assert (curve.read(), curve.is_over) == ([], False)
    assert (write(curve, (6, 0.1)), curve.is_over) == ([6], True)
