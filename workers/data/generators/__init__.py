"""Generated tasks: the project's own, each a module here with a `generate` function, and reasoning-gym's."""

import importlib
from collections.abc import Iterator
from typing import Literal

from workers.data.problem import Problem

GeneratorName = Literal["arithmetic", "quiz", "refunds", "rewriting", "support", "support_pairs"]
Role = Literal["train", "validation", "test"]


def generate(name: GeneratorName, split: Role, rows: int, seed: int) -> Iterator[Problem]:
    problems: Iterator[Problem] = importlib.import_module(f"{__name__}.{name}").generate(split, rows, seed)
    return problems
