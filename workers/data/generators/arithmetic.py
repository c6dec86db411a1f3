"""Two-step word problems with worked solutions. Each split tells other stories."""

import random
from collections.abc import Iterator

from workers.data.generators import Role
from workers.data.problem import Problem

THINGS = ("bolts", "apples", "tiles", "books", "lamps", "seeds", "cups", "stamps")
STORIES = {
    "train": (
        "A shop has {a} boxes of {b} {things} and sells {c} {things}. How many are left?",
        "Each of {a} shelves holds {b} {things}. {c} are taken away. How many remain?",
    ),
    "validation": ("A van brings {a} crates with {b} {things} in each, but {c} get lost. How many arrive?",),
    "test": ("A club buys {a} packs of {b} {things} and gives {c} of the {things} away. How many does it keep?",),
}


def generate(split: Role, rows: int, seed: int) -> Iterator[Problem]:
    draw = random.Random(f"arithmetic {split} {seed}")
    for index in range(rows):
        a, b = draw.randint(2, 12), draw.randint(2, 20)
        c = draw.randint(1, a * b - 1)
        question = draw.choice(STORIES[split]).format(a=a, b=b, c=c, things=draw.choice(THINGS))
        solution = f"{a} * {b} = {a * b}\n{a * b} - {c} = {a * b - c}\n#### {a * b - c}"
        yield Problem(
            id=f"{split}-{index}",
            messages=[{"role": "user", "content": question}],
            answer=str(a * b - c),
            demonstration=[{"role": "assistant", "content": solution}],
        )
