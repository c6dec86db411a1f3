"""What a row says about which replies are preferred."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from workers.data.problem import Problem

Kind = Literal["pair", "good", "bad"]


def kind_of(problem: Problem) -> Kind | None:
    """None for plain text, a prompt alone, and a pair of equal replies. A demonstration alone is a good reply."""
    if not problem.messages or problem.demonstration == problem.rejected:
        return None
    if not problem.rejected:
        return "good"
    return "pair" if problem.demonstration else "bad"


def first_of_each_kind(problems: Iterable[Problem], count: int | None) -> list[Problem]:
    """In their order. The first rows alone might all have one label."""
    seen: Counter[Kind | None] = Counter()
    kept = []
    for problem in problems:
        seen[kind := kind_of(problem)] += 1
        if count is None or seen[kind] <= count:
            kept.append(problem)
    return kept


def hold_a_preference(problems: Iterable[Problem]) -> bool:
    """Whether there is a pair among them, or both a good and a bad reply."""
    kinds = set()
    for problem in problems:
        kinds.add(kind_of(problem))
        if "pair" in kinds or kinds >= {"good", "bad"}:
            return True
    return False
