"""What the report says of each axis, on sweeps whose true effects are known."""

import itertools
import random

import pytest

from benchmarks.report_scale import make_sweep
from orchestrator.report.axes import ScoredTrial, axis_charts
from orchestrator.report.effect_words import effect_blocks
from orchestrator.report.effects import Run, matched_effects, searched_effects, two_sided_tail
from orchestrator.report.parallel import parallel_blocks
from orchestrator.report.sweep import Sweep
from orchestrator.store.layout import Root


def grid(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


@pytest.fixture
def said(tmp_path):
    """The verdicts with their grounds, and the note under them. A score of None is a failure."""
    base = make_sweep(Root(tmp_path), trials=1, steps=0, metrics=0)

    def said(points, score, stage_of=None, **more):
        trials, stages = [], []
        for number, params in enumerate(points):
            name, value = f"t{number}", score(**params)
            state = "failed" if value is None else "ok"
            trials.append({"id": name, "params": params, "state": state, "metric": value, "rank": None})
            path = stage_of(**params) if stage_of else name
            stages.append({"stage": "a", "scope": "trial", "run_ids": [name], "path": path})
        manifest = base | {"metric": "a.x", "trials": trials, "stages": stages} | more
        *findings, note = effect_blocks(Sweep(manifest, "s", alone=True))
        return dict(findings[0].findings) if findings else {}, note.text

    return said


def test_effects_stand_beside_the_noise_between_seeds_and_the_largest_comes_first(said):
    points = grid(note=["a", "b"], size=[1, 2], lr=[1, 2, 3], fold=[-1, 0, 1])
    found, note = said(points, lambda note, size, lr, fold: lr + size / 100 + fold / 10, average_over=["fold"])
    assert list(found) == [
        "lr mattered, by 2.",
        "size: 0.01 on average, which seeds alone could give.",
        "note made no difference.",
    ]
    assert found["lr mattered, by 2."].startswith(
        "lr=3 beats lr=1 in 4 of 4 comparisons with all else equal, by 2 each"
    )
    assert note == "Noise: changing fold alone gives a.x a standard deviation of 0.1."


def test_without_seeds_nothing_is_said_to_have_mattered_and_less_may_be_better(said):
    found, note = said(grid(lr=[1, 2]), lambda lr: lr * 10, goal="min")
    assert found == {"lr moved a.x by 10.": "lr=1 beats lr=2 in the one comparison with all else equal."}
    assert "noise between seeds is unknown" in note


def test_seeds_that_share_their_result_or_change_nothing_are_no_evidence(said):
    points = grid(lr=[1, 2], seed=[0, 1, 2])
    for stage_of, words in ((lambda lr, seed: f"a-{lr}", "is unknown"), (None, "never changed a.x")):
        found, note = said(points, lambda lr, seed: lr, stage_of)
        assert (list(found), words in note) == (["lr moved a.x by 1."], True)


def test_zipped_axes_get_one_verdict_together(said):
    points = [{"model": m, "lr": lr, "epochs": e} for m, lr in (("small", 3), ("large", 1)) for e in (1, 2)]
    found, _ = said(points, lambda model, lr, epochs: 10 * lr + epochs)
    assert list(found) == ["model and lr together moved a.x by 20 on average.", "epochs moved a.x by 1 on average."]
    assert "cannot be told apart" in next(iter(found.values()))


def test_hand_picked_trials_are_compared_only_where_one_axis_differs_and_may_lack_one(said):
    points = [{"method": "full"}, {"method": "lora", "r": 4}, {"method": "lora", "r": 8}]
    found, _ = said(points, lambda method, r=100: r)
    assert list(found) == ["r moved a.x by 4.", "Nothing can be said of method."]
    assert found["Nothing can be said of method."] == "It never changes alone, but with r."
    found, _ = said([{}, {"r": None}], lambda **own: len(own))
    assert found["r moved a.x by 1."].startswith("r=null beats r=(not set)")


def test_a_failed_trial_does_not_pass_one_axis_effect_to_another(said):
    found, note = said(grid(a=[0, 1], b=[0, 1]), lambda a, b: None if a and b else 10 * a)
    assert list(found) == ["a moved a.x by 10.", "b made no difference."]
    assert "Left out: 1 trial" in note


def test_effects_that_cancel_are_not_called_no_difference(said):
    found, _ = said(grid(a=[0, 1], b=[0, 1]), lambda a, b: a ^ b)
    assert (
        "Its lead runs from -1 to 1. Which is better changes with the other axes"
        in found["a moved a.x by 0 on average."]
    )


def test_a_search_is_judged_by_thirds_once_it_has_enough_trials(said):
    draw = random.Random(0)
    points = [{"idle": draw.random(), "lr": n} for n in range(30)]
    found, note = said(points, lambda idle, lr: lr, search={"method": "random"})
    assert list(found) == ["lr went with a difference of 20.", "idle: no clear effect."]
    assert "better with lr=20 to 29 than with lr=0 to 9" in found["lr went with a difference of 20."]
    assert "may get the other's credit" in note
    assert said(points[:5], lambda idle, lr: lr, search={"method": "random"})[0] == {}


@pytest.mark.parametrize(
    ("effects", "points"), [(matched_effects, grid(a=range(4), seed=range(3))), (searched_effects, grid(a=range(15)))]
)
def test_noise_alone_is_seldom_taken_for_an_effect(effects, points):
    draw = random.Random(0)
    sweeps = ([Run(params, draw.gauss(0, 1), str(n)) for n, params in enumerate(points)] for _ in range(500))
    assert 5 <= sum(effects(runs, ["seed"]).effects[0].is_beyond_chance for runs in sweeps) <= 30


@pytest.mark.parametrize(
    ("t", "freedom"), [(12.706, 1), (4.303, 2), (3.182, 3), (2.228, 10), (2.045, 29), (1.972, 200)]
)
def test_students_tail_agrees_with_the_tables(t, freedom):
    assert two_sided_tail(t, freedom) == pytest.approx(0.05, abs=1e-4)


def test_a_trial_that_lacks_an_axis_has_a_place_of_its_own_in_the_charts():
    points = [{"m": "b", "lr": 0.01}, {"m": "a", "lr": 0.1}, {"m": "a", "lr": 1}, {"m": "b"}]
    trials = [ScoredTrial(f"t{n}", params, n, None, None) for n, params in enumerate(points)]
    model, lr, metric = parallel_blocks("a.x", True, trials)[0].charts[0]["columns"]
    assert (model["heights"], metric["heights"]) == ([1, 0, 0, 1], [0, 0.3333, 0.6667, 1])
    assert (lr["heights"], lr["ticks"][-1]) == ([0.15, 0.575, 1, 0], (0, "(not set)"))
    assert [point["x"] for point in axis_charts("a.x", trials)[1]["points"]] == [0.01, 0.1, 1]
    assert [point["value"] for point in axis_charts("a.x", trials[2:])[1]["points"]] == ["1", "(not set)"]


def test_axes_whose_effects_cancel_out_on_average_still_come_first(said):
    points = grid(c=[0, 1], a=[0, 1], b=[0, 1], seed=[0, 1, 2])
    found, _ = said(points, lambda c, a, b, seed: 0.6 * (a != b) + 0.03 * c + seed / 1000)
    depends = "mattered, by 0.6, in a direction that depends on the other axes."
    assert sorted(list(found)[:2]) == [f"a {depends}", f"b {depends}"]
    assert list(found)[2] == "c mattered, by 0.03."
