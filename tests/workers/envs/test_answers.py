from pathlib import Path

import pytest

from workers.data.problem import Problem
from workers.envs.load import load_env
from workers.envs.settings import EnvSettings
from workers.stage.files import read_jsonl

SOLUTIONS = Path(__file__).parents[4] / "shared" / "data" / "gsm8k" / "example_model_solutions.jsonl"


def score(rule, answer, reply, **args):
    env = load_env(EnvSettings(reward=rule, reward_args=args))
    return env.step(Problem("", [], answer), [{"role": "assistant", "content": reply}])


@pytest.mark.parametrize(
    ("answer", "reply", "correct"),
    [
        ("1,000", "It costs $1000.00.", True),
        ("steps 3 and 4\n#### 18", "9 * 2 = 18", True),
        ("18", "#### 18\nThat took 3 steps.", True),
        ("18", "#### 1. Setup\nSo we have\n#### 18", True),
        ("18", "The answer is 18 eggs in 3 days.", True),
        ("18", "The answer is 9 * 2 = 18.", True),
        ("0.5", r"\boxed{\frac{1}{2}} of 8", True),
        ("0.75", "3/4", True),
        ("1200", r"\boxed{1{,}200}", True),
        ("1200", "So it costs $1{,}200$.", True),
        ("1200", r"\boxed{1\,200}", True),
        ("1200", r"\boxed{1,\!200}", True),
        ("-0.5", r"\boxed{\frac{-1}{2}}", True),
        ("18", r"\boxed{\text{\textbf{18}}} in 3 days", True),
        ("18", "#### 1. Setup\n9 eggs\n#### 2. Total\nThe answer is 18.", True),
        ("2", "#### 1. Setup\n9 eggs\n#### 2. Total\nThat makes 18.", False),
        ("18", "Answer:\n1. There are 9 eggs.\n2. Twice that is 18.", True),
        ("1", "Answer: 1) There are 9 eggs.\n\n2) Twice that is 18.", False),
        ("1", "Answer: 1. That took 3 steps.\nDone in 2.", True),
        ("1", "Answer:\n1.\nThat took 3 steps.", True),
        ("-5", "It falls to -$5", True),
        ("5", "It falls to -5", False),
        ("5", "pages 3-5", True),
        ("3", "1,2,3", True),
        ("2500", "2.5e3", True),
        ("18", "18 or 19", False),
        ("18", "<think>18</think>no idea", False),
        ("18", "<think>maybe 18", False),
        ("0", "1/0", False),
        ("12345678901234567890", "12345678901234567891", False),
        ("9", "9" * 50_000, False),
    ],
    ids=lambda value: str(value)[:24],
)
def test_numeric_compares_the_final_numbers(answer, reply, correct):
    reward = score("numeric", answer, reply)
    assert (reward.value, reward.correct) == (float(correct), correct)


@pytest.mark.parametrize(
    ("rule", "args", "answer", "reply", "expected"),
    [
        ("exact", {}, "007", " 007\n", (1, True, True)),
        ("exact", {}, "007", "7", (0, False, True)),
        ("exact", {}, "yes", "Yes", (0, False, True)),
        ("exact", {"ignore_case": True}, "yes", "<think>no</think>Yes", (1, True, True)),
        ("exact", {}, "yes", "", (0, False, False)),
        ("numeric", {}, "3", "three", (0, False, False)),
        ("numeric", {"tolerance": 0.01}, "3.14", "3.1416", (1, True, True)),
        ("regex", {"pattern": r"Label: (\w+)"}, "b", "Label: a\nLabel: b", (1, True, True)),
        ("regex", {"pattern": r"Label: (\w+)"}, "b", "b", (0, False, False)),
        ("regex", {"pattern": r"^\w+$"}, "b", "a", (1, False, True)),
        ("json", {}, '{"a": 1, "b": "x"}', '```json\n{"b": "x", "a": 1.0}\n```', (1, True, True)),
        ("json", {}, '{"a": 1, "b": "x"}', '{"a": true, "b": "x"}', (0.5, False, True)),
        ("json", {}, '{"a": 1}', '{"a": 1, "made_up": 2}', (0.5, False, True)),
        ("json", {"fields": ["a"]}, '{"a": 1, "b": 2}', '{"a": 1, "c": 3}', (1, True, True)),
        ("json", {}, '{"a": 1}', '{"a": 1', (0, False, False)),
    ],
)
def test_a_rule_gives_value_correctness_and_validity(rule, args, answer, reply, expected):
    reward = score(rule, answer, reply, **args)
    assert (reward.value, reward.correct, reward.valid) == expected


@pytest.mark.parametrize(("rule", "answer"), [("numeric", "many"), ("json", "[1]"), ("exact", None)])
def test_an_answer_that_the_rule_cannot_use_is_an_error_and_not_a_zero(rule, answer):
    reward = score(rule, answer, "1")
    assert reward.value is None
    assert "answer" in reward.error


@pytest.mark.skipif(not SOLUTIONS.is_file(), reason="needs the public data sets")
def test_numeric_agrees_with_the_published_gsm8k_verdicts():
    agreements = [
        score("numeric", row["ground_truth"], model["solution"]).correct == model["is_correct"]
        for row in read_jsonl(SOLUTIONS)
        for model in row.values()
        if isinstance(model, dict)
    ]
    assert len(agreements) == 5276
    assert sum(agreements) / len(agreements) >= 0.999
