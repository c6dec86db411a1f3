import re
from typing import get_args

import pytest

from workers.data.problem import Problem
from workers.evaluation.robustness import perturbed
from workers.evaluation.settings import Perturbation

TEXT = "Mary bought 1 200 apples for $3.50 each, and sold 45 of them."
MESSAGES = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": TEXT}]


@pytest.mark.parametrize("kind", get_args(Perturbation))
def test_only_the_users_words_change_and_a_seed_decides_how(kind):
    problem = Problem("p", MESSAGES, "45")
    texts = set()
    for seed in range(30):
        changed = perturbed(problem, kind, seed)
        assert changed == perturbed(problem, kind, seed)
        assert (changed.messages[0], changed.answer) == (MESSAGES[0], "45")
        texts.add(changed.messages[1]["content"])
    assert len(texts) > 1
    assert TEXT not in texts
    assert problem.messages[1]["content"] == TEXT
    assert all(re.findall(r"\d[\d. ]*\d", text) == ["1 200", "3.50", "45"] for text in texts)
