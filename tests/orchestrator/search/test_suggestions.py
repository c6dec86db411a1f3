import math
from statistics import median

import pytest

from orchestrator.errors import UsageError
from orchestrator.plan.overrides import parse_override
from orchestrator.plan.plan import UNSUGGESTED, Invocation
from orchestrator.plan.settings import SearchSettings
from orchestrator.run.launch import Launch
from orchestrator.search.space import Space, rounded
from orchestrator.search.suggester import Suggester

SWEEP = """
x: 1
y: a
seed: 0
sweep:
  metric: a.score
  params: {x: "tag(log, interval(1e-5, 1e-1))", y: [a, b]}
  search: {method: random, trials: 6}
stages: {a: {cmd: [echo, "${x}", "${y}", "${seed}"]}}
"""


def axes(*texts):
    return [parse_override(text, list) for text in texts]


def params_of(graph):
    return [trial.params for trial in graph.plan.trials]


def search(space, method, count, seed=0, score=None):
    suggester, seen = Suggester(space, SearchSettings(method=method, trials=count, seed=seed, startup=8), []), []
    while len(seen) < count and (suggestion := suggester.ask()) is not None:
        suggester.accept()
        seen.append(suggestion)
        suggester.tell_score(suggestion, score(suggestion) if score else 0)
    return seen


def test_a_random_search_is_planned_whole_and_a_larger_budget_extends_it(graph_of):
    six = params_of(graph_of(SWEEP))
    assert len({params["x"] for params in six}) == 6
    assert params_of(graph_of(None, "sweep.search.trials=9"))[:6] == six
    assert params_of(graph_of(None, "sweep.search.seed=1")) != six


def test_each_suggestion_runs_with_every_seed_that_is_averaged_over(graph_of):
    trials = params_of(graph_of(SWEEP, "seed=1,2", "sweep.average_over=[seed]", "sweep.search.trials=3"))
    assert [trial["seed"] for trial in trials] == [1, 2] * 3
    assert len({trial["x"] for trial in trials}) == 3


def test_skipped_settings_take_no_place_in_the_budget(graph_of):
    trials = params_of(graph_of(SWEEP, "sweep.cases=[{when:{y:a},skip:true}]"))
    assert [trial["y"] for trial in trials] == ["b"] * 6


def test_values_follow_hydras_grammar():
    grammar = ["log=tag(log,interval(1e-6,1))", "whole=int(interval(1,4))", "step=range(0.1,0.5,0.1)", "any=[1,2],true"]
    seen = search(Space(axes(*grammar), ()), "random", 200)
    assert 1e-4 < median(s["log"] for s in seen) < 1e-2
    assert all(1e-6 <= s["log"] <= 1 for s in seen)
    assert {repr(s["whole"]) for s in seen} == {"1", "2", "3", "4"}
    assert {s["step"] for s in seen} == {0.1, 0.2, 0.3, 0.4}
    assert {repr(s["any"]) for s in seen} == {"[1, 2]", "True"}


@pytest.mark.parametrize(
    ("axis", "value", "short"),
    [
        ("x=tag(log,interval(1e-5,1e-1))", 0.000312345, 0.000312),
        ("x=interval(0.99,0.9999)", 0.99912345, 0.99912),
        ("x=interval(0.123456,10)", 0.1235, 0.123456),
    ],
)
def test_a_sampled_value_is_short_and_stays_in_its_interval(axis, value, short):
    assert rounded(*axes(axis), value) == short


@pytest.mark.parametrize("method", ["random", "tpe"])
def test_a_small_space_is_tried_once_through_and_then_the_search_ends(method):
    seen = search(Space(axes("x=range(0,15)", "y=a,b,c"), ()), method, 100, score=lambda s: s["x"])
    assert sorted((s["x"], s["y"]) for s in seen) == [(x, y) for x in range(15) for y in "abc"]


def test_tpe_closes_in_on_the_best_settings_and_chance_does_not():
    def score(suggestion):
        return -abs(math.log10(suggestion["x"]) + 4)

    space = Space(axes("x=tag(log,interval(1e-8,1))"), ())
    late = {
        m: median(score(s) for seed in range(3) for s in search(space, m, 30, seed, score)[15:])
        for m in ("tpe", "random")
    }
    assert late["tpe"] > late["random"] / 2


def test_a_resumed_search_draws_what_an_unbroken_one_would():
    def score(suggestion):
        return -abs(suggestion["x"] - 0.3) - abs(suggestion["y"] - 0.6)

    space = Space(axes("x=interval(0,1)", "y=interval(0,1)"), ())
    unbroken = search(space, "tpe", 20, score=score)
    for count in range(10, 20):
        resumed = Suggester(space, SearchSettings(method="tpe", trials=20, startup=8), unbroken[:count])
        for suggestion in unbroken[:count]:
            resumed.tell_score(suggestion, score(suggestion))
        assert resumed.ask() == unbroken[count]


def test_a_vast_range_of_whole_numbers_is_never_listed(graph_of):
    assert len(params_of(graph_of(SWEEP, "x=int(interval(0,1e12))"))) == 6


def test_later_trials_are_checked_with_the_overrides_of_reruns(graph_of):
    graph_of(SWEEP)
    invocation = Invocation("s", ["sweep.search.method=tpe"], amendments={UNSUGGESTED: ["seed=7"]})
    with Launch(invocation) as launch:
        assert {probe.stages["a"].argv()[-1] for probe in launch.plan().probes} == {"7"}


def test_only_earlier_trials_that_lie_in_the_space_are_its_history():
    space = Space(axes("x=interval(0,1)", "y=1,inf", "seed=1,2"), ["seed"])
    earlier = [
        {"x": 0.5, "y": 1, "seed": 1},
        {"x": 0.5, "y": 1, "seed": 2},
        {"x": 1, "y": "Infinity"},
        {"x": 2.0, "y": 1},
        {"x": 0.1, "y": True},
        {"x": 0.2},
        {"x": 0.3, "y": 1, "other": 0},
    ]
    assert space.suggestions_among(earlier) == [{"x": 0.5, "y": 1}, {"x": 1, "y": math.inf}]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sweep.search.method=tp"], "Did you mean tpe"),
        (["sweep.search.trials=null"], "how many trials"),
        (["sweep.search.method=grid"], "a grid runs every combination"),
        (["sweep.search.method=tpe", "sweep.metric=null"], "needs sweep.metric"),
        (["x=interval(2,1)"], "to a higher one"),
        (["x=tag(log,interval(0,1))"], "start above 0"),
        (["~x", "~y"], "no axis to search"),
        (["sweep.average_over=[x]"], "cannot cover an interval"),
        (["sweep.prune.metric=score", "sweep.prune.stage=b"], "no stage 'b'"),
        (["sweep.prune.min_step=5"], "sweep.prune.metric: expected"),
        (["sweep.prune.metric=loss"], "sweep.prune.goal"),
        (["sweep.prune.metric=score", "sweep.prune.factor=1"], "2 or more"),
        (["sweep.prune.metric=score", "stages.a.metrics=all.jsonl"], "cannot tell their curves apart"),
        # Only the first trial is known yet, but every choice is checked.
        (["sweep.search.method=tpe", "y=a,b,c,d,e,f,g", "+sweep.choices.y=[a,b,c,d,e,f]"], "not 'g'"),
    ],
)
def test_a_bad_search_is_refused_before_anything_runs(graph_of, overrides, message):
    with pytest.raises(UsageError, match=message):
        graph_of(SWEEP, *overrides)
