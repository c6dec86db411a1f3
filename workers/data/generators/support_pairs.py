"""The support task as preference pairs: the right team is chosen, and another one rejected."""

import random
from collections.abc import Iterator
from dataclasses import replace

from workers.data.generators import Role, support
from workers.data.problem import Problem


def generate(split: Role, rows: int, seed: int) -> Iterator[Problem]:
    draw = random.Random(f"support_pairs/{split}/{seed}")
    for problem in support.generate(split, rows, seed):
        wrong = draw.choice([team for team in support.TEAMS if team != problem.answer])
        yield replace(problem, rejected=[{"role": "assistant", "content": wrong}])
