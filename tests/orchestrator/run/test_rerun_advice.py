"""The `sweep.cases` that a rerun suggests must match its trials and no others."""

import pytest

from orchestrator.run.rerun import _conditions

ZIPPED = [{"a": 1, "b": "x"}, {"a": 1, "b": "y"}, {"a": 2, "b": "y"}]
PICKED = [{"a": 1, "b": "y"}, {"a": 2}, {"a": 1, "b": "x"}, {"a": 1, "b": "y", "c": 1}]


@pytest.mark.parametrize(
    ("trials", "numbers", "conditions"),
    [
        (ZIPPED, [1, 2], [{"b": "y"}]),
        (ZIPPED, [0, 2], [ZIPPED[0], ZIPPED[2]]),
        (PICKED, [1], [{"a": 2}]),
        (PICKED, [2], [PICKED[2]]),
        (PICKED, [0], []),
        (PICKED, [3], []),
    ],
)
def test_for_zipped_axes_and_hand_picked_trials(trials, numbers, conditions):
    assert _conditions(trials, [trials[number] for number in numbers]) == conditions
