import random

import pytest

from workers.evaluation.metrics import (
    paired_gain,
    paired_interval,
    sampled_metrics,
    split_metrics,
    student_interval,
    wilson_interval,
)


def test_intervals_match_textbook_values():
    assert wilson_interval([1] * 81 + [0] * 182) == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert wilson_interval([0] * 20) == pytest.approx([0, 0.1611], abs=1e-4)
    assert student_interval([1.0, 2.0, 3.0]) == pytest.approx([2 - 2.484, 2 + 2.484], abs=1e-3)
    assert student_interval(range(11)) == pytest.approx([5 - 2.228, 5 + 2.228], abs=1e-3)
    assert student_interval([0.3]) is wilson_interval([]) is paired_interval([], []) is None


@pytest.mark.parametrize("problems", [8, 30, 200])
def test_equal_policies_seldom_look_improved(problems):
    draw = random.Random(0)

    def scores():
        return [draw.random() < 0.4 for _ in range(problems)]

    assert sum(paired_interval(scores(), scores())[0] > 0 for _ in range(1000)) <= 40


def test_pairing_finds_a_gain_that_separate_intervals_would_miss():
    before = [1] * 50 + [0] * 50
    after = [1] * 60 + [0] * 40
    assert wilson_interval(before)[1] > wilson_interval(after)[0]
    assert paired_interval(before, after)[0] > 0


def test_a_gain_pairs_by_id_leaves_out_the_unscored_and_counts_a_lower_loss():
    before = [{"id": "a", "loss": 3.0}, {"id": "b", "loss": 1.5}, {"id": "c", "loss": 9.0}]
    after = [{"id": "c", "loss": None}, {"id": "b", "loss": 1.0}, {"id": "a", "loss": 1.5}]
    gain = paired_gain(before, after, "loss")
    assert (gain["gain"], gain["problems"]) == (1.0, 2)


def test_samples_count_by_problem_and_a_cut_off_reply_is_not_valid():
    outcomes = [("a", True, 1.0), ("a", False, 0.5), ("b", False, 0.25), ("b", None, None)]
    rest = {"reply": "x", "valid": True, "too_long": False}
    rows = [{"id": i, "correct": c, "reward": r, "truncated": i == "b", **rest} for i, c, r in outcomes]
    metrics = sampled_metrics(rows) | split_metrics(rows)
    wanted = {"avg@k": 0.5, "pass@k": 0.5, "sampled_accuracy": 0.25, "validity": 0.5, "unscored": 1, "problems": 2}
    assert {name: metrics[name] for name in wanted} == wanted
    assert metrics["pass@k_interval"] == wilson_interval([1, 0])


@pytest.mark.parametrize("problems", range(2, 8))
def test_a_constant_gain_excludes_zero_only_where_a_sign_test_would(problems):
    rewards = [0.1 * n for n in range(problems)]  # Their gains are equal but for rounding.
    for before, after in [(rewards, [reward + 0.3 for reward in rewards]), ([0] * problems, [1] * problems)]:
        significant = 2 * 0.5**problems < 0.05
        assert (paired_interval(before, after)[0] > 0) == (paired_interval(after, before)[1] < 0) == significant
