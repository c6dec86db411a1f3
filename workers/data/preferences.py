"""What a row says about which replies are preferred."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal

from workers.data.labels import LABEL_COLUMNS, PERHAPS_LABELS
from workers.data.problem import Problem
from workers.data.records import plain_name
from workers.stage.files import JsonObject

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


def unread_preferences(sources: Iterable[JsonObject]) -> Iterator[str]:
    """From `bootstrap`'s summaries. Where such a column is left unused, bad replies pass for good ones."""
    for source in sources:
        for column in source.get("unused_columns", ()):
            found = f"The column {column} of {source['source']} was not read"
            if plain_name(column) == "rejected":
                yield f"{found}, so its rows are no pairs. Leave task.answer unset, or name another column than chosen."
            elif plain_name(column) in (*LABEL_COLUMNS, *PERHAPS_LABELS):
                yield (
                    f"{found}, so all its replies count as good. If it says which are, give the source "
                    f"'label_column: {column}'."
                )
