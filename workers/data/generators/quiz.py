"""Short questions in three fields, each answered by a whole number. Each split words them differently."""

import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from workers.data.generators import Role
from workers.data.problem import Problem

_NOUNS = """
anchor basket candle dolphin engine feather garden harbour island jacket kettle lantern meadow needle orchard
pepper quarry ribbon saddle tunnel umbrella valley window yogurt zebra bridge cactus desert falcon glacier helmet igloo
jungle ladder magnet napkin oyster pillow rocket sparrow teapot violin walnut almond barrel castle dragon fountain
"""
_ENDINGS = ("", "s")
_UNITS = {
    ("hours", "minutes"): 60,
    ("days", "hours"): 24,
    ("weeks", "days"): 7,
    ("metres", "centimetres"): 100,
    ("kilograms", "grams"): 1000,
    ("feet", "inches"): 12,
}
_PLACES = {"a": r"\d{1,9}", "b": r"\d{1,9}", "word": "[a-z]+", "large": "[a-z]+", "small": "[a-z]+"}


@dataclass(frozen=True)
class _Kind:
    field: str
    answer: Callable[[dict[str, str]], int | None]
    train: tuple[str, ...]
    validation: str
    test: str

    def wordings(self, split: Role) -> tuple[str, ...]:
        return self.train if split == "train" else (getattr(self, split),)


_KINDS = (
    _Kind(
        "math",
        lambda v: int(v["a"]) + int(v["b"]),
        ("What is {a} plus {b}?", "Add {a} and {b}.", "How much is {a} + {b}?"),
        "Give the sum of {a} and {b}.",
        "Find the total of {a} and {b}.",
    ),
    _Kind(
        "math",
        lambda v: int(v["a"]) * int(v["b"]),
        ("What is {a} times {b}?", "Multiply {a} by {b}.", "Work out {a} * {b}."),
        "Give the product of {a} and {b}.",
        "Find {a} multiplied by {b}.",
    ),
    _Kind(
        "words",
        lambda v: len(v["word"]),
        ("How many letters are in {word}?", "Count the letters of {word}.", "What is the length of the word {word}?"),
        "Give the number of letters in {word}.",
        "Find how many letters spell {word}.",
    ),
    _Kind(
        "words",
        lambda v: sum(letter in "aeiou" for letter in v["word"]),
        ("How many vowels are in {word}?", "Count the vowels of {word}.", "What is the vowel count of {word}?"),
        "Give the number of vowels in {word}.",
        "Find how many vowels {word} has.",
    ),
    _Kind(
        "units",
        lambda v: (factor := _UNITS.get((v["large"], v["small"]))) and factor * int(v["a"]),
        ("How many {small} are in {a} {large}?", "Convert {a} {large} to {small}.", "What is {a} {large} in {small}?"),
        "Give {a} {large} as {small}.",
        "Find how many {small} make {a} {large}.",
    ),
)
_PATTERNS = [
    (kind, re.compile(re.sub(r"\\\{(\w+)\\\}", lambda m: f"(?P<{m[1]}>{_PLACES[m[1]]})", re.escape(text.casefold()))))
    for kind in _KINDS
    for text in (*kind.train, kind.validation, kind.test)
]


@dataclass(frozen=True)
class Solved:
    question: str
    field: str
    answer: int


def solve(text: str) -> Solved | None:
    """Of the quiz question that a text holds, if it holds one."""
    plain = " ".join(text.casefold().split())
    for kind, pattern in _PATTERNS:
        if (match := pattern.search(plain)) and (answer := kind.answer(match.groupdict())) is not None:
            return Solved(match[0], kind.field, answer)
    return None


def generate(split: Role, rows: int, seed: int) -> Iterator[Problem]:
    draw = random.Random(f"quiz {split} {seed}")
    fields = list(dict.fromkeys(kind.field for kind in _KINDS))
    asked: set[str] = set()
    for index in range(rows):
        kinds = [kind for kind in _KINDS if kind.field == fields[index % len(fields)]]
        # The corpus drops repeats, which would thin out the field that has the fewest questions.
        for _ in range(20):
            kind, (large, small) = draw.choice(kinds), draw.choice(list(_UNITS))
            values = {"a": str(draw.randint(2, 99)), "b": str(draw.randint(2, 99)), "large": large, "small": small}
            values["word"] = draw.choice(_NOUNS.split()) + draw.choice(_ENDINGS)
            if (question := draw.choice(kind.wordings(split)).format(**values)) not in asked:
                break
        asked.add(question)
        answer = str(kind.answer(values))
        shown = [{"role": "assistant", "content": answer}]
        yield Problem(f"{split}-{index}", [{"role": "user", "content": question}], answer, shown, {"field": kind.field})
