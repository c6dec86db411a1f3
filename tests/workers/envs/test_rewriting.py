from pathlib import Path

import pytest
import yaml

from workers.data.generators import generate
from workers.data.problem import Problem
from workers.envs.load import load_env
from workers.envs.settings import EnvSettings

TASK = yaml.safe_load((Path(__file__).parents[3] / "conf" / "task" / "rewriting.yaml").read_text())
SOURCE = (
    "Please be advised that invoice 412 is due on Friday, going forward. "
    "Needless to say, the Oslo office is not open, so to speak."
)
PROBLEM = Problem("", [], info={"source": SOURCE, "format": "prose", "max_words": 16})
GOOD = "Invoice 412 is due on Friday. The Oslo office is not open."


def score(reply, mode, problem=PROBLEM):
    settings = EnvSettings(**{name: TASK[name] for name in ("reward", "reward_modes", "check")}, reward_mode=mode)
    return load_env(settings).step(problem, [{"role": "assistant", "content": reply}])


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_every_demonstration_gets_full_marks_and_copying_does_not(split):
    for problem in generate("rewriting", split, 100, seed=0):
        shown = score(problem.demonstration[0]["content"], "strict", problem)
        copied = score(problem.info["source"], "lenient", problem)
        assert (shown.value, shown.correct) == (pytest.approx(1), True)
        assert copied.value < 0.8
        assert not copied.correct


@pytest.mark.parametrize(
    ("reply", "part"),
    [
        ("Invoice 412 is due on Friday. The office is not open.", "faithfulness"),
        (GOOD.replace("not ", ""), "faithfulness"),
        ("Basically " + GOOD.replace("Invoice", "invoice"), "clarity"),
        ("- Invoice 412 is due on Friday.\n- The Oslo office is not open.", "format"),
        (GOOD + " We thought that you would like to hear about it.", "length"),
    ],
)
def test_a_flaw_lowers_its_part_and_fails_the_check(reply, part):
    reward = score(reply, "lenient")
    assert {name for name in ("faithfulness", "clarity", "format", "length") if reward.parts[name] < 1} == {part}
    assert 0.5 < reward.value < 1
    assert reward.correct is False


@pytest.mark.parametrize(
    ("reply", "penalty"),
    [
        (GOOD + " Call Lisbon.", "invented_detail"),
        (GOOD + " Invoice 412 is due.", "repetition"),
        ("Sure! " + GOOD, "wrapper_phrase"),
        ("Option a. " + GOOD, "option_menu"),
        (GOOD + " Ask [name].", "placeholder"),
    ],
)
def test_a_penalty_is_logged_in_both_modes_and_costs_only_in_the_strict_one(reply, penalty):
    lenient, strict = score(reply, "lenient"), score(reply, "strict")
    assert lenient.parts[penalty] == strict.parts[penalty] > 0
    assert strict.value < lenient.value == pytest.approx(1)


def test_saying_nothing_earns_nothing():
    reward = score("...", "lenient")
    assert (reward.value, reward.correct, reward.valid) == (0, False, False)
