import signal
import subprocess
import sys
from statistics import fmean

import pytest
import yaml

from tests.orchestrator.harness import REPOSITORY
from workers import check_workers
from workers.data.generators import generate
from workers.data.generators.quiz import solve
from workers.envs.router.stand_ins import SPECIALISTS
from workers.stage.files import read_result


@pytest.mark.parametrize(
    ("question", "field", "answer"),
    [
        ("Give the sum of 17 and 25.", "math", 42),
        ("Work out 12 * 11.", "math", 132),
        ("It rains.  HOW MANY VOWELS are in meadow?", "words", 3),
        ("Find how many letters spell kettles.", "words", 7),
        ("What is 3 weeks in days?", "units", 21),
    ],
)
def test_quiz_questions_are_solved(question, field, answer):
    assert (solve(question).field, solve(question).answer) == (field, answer)


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_each_stand_in_is_good_in_its_own_field_only_and_says_what_it_is(split):
    problems = list(generate("quiz", split, 300, 0))
    for specialist in SPECIALISTS:
        right = {True: [], False: []}
        for problem in problems:
            reply = specialist.reply(problem.messages[-1]["content"])
            assert "stand-in" in reply
            right[problem.info["field"] == specialist.field].append(f"Answer: {problem.answer}\n" in reply)
        assert fmean(right[True]) > 0.85 > 0.3 > fmean(right[False])


def test_one_command_serves_them_and_prints_settings_that_work(tmp_path):
    command = [sys.executable, "-m", "workers.stand_ins", "--port", "0"]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True) as server:
        try:
            printed = yaml.safe_load("".join(server.stdout.readline() for _ in range(4 + len(SPECIALISTS))))
            check_workers.run(check_workers.Settings(**printed, output_dir=tmp_path))
        finally:
            server.send_signal(signal.SIGTERM)
    assert read_result(tmp_path)["api"]["@units"]["provider"] == "stand-in"
