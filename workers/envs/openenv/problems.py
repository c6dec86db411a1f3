"""A problem of an OpenEnv server is the arguments of its `reset`, so making one needs no server."""

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace

from workers.data.cells import Cells, is_empty, parsed
from workers.data.generators import Role
from workers.data.problem import Message, Problem
from workers.data.records import Row, UnusableRow
from workers.data.settings import MOST_SEEDS

PLACEHOLDER = "stands_in"
"""Marks the message that holds the place of the first observation."""
_ROLES = ("train", "validation", "test")
_RANGES = 2**31 // MOST_SEEDS  # Many games take only a signed 32-bit seed.


def seeded(role: Role, count: int, seed: int, arguments: Row) -> Iterator[Problem]:
    """Each role has a range of seeds of its own."""
    first = (len(_ROLES) * seed + _ROLES.index(role)) % _RANGES * MOST_SEEDS
    for own in range(first, first + count):
        reset = arguments | {"seed": own}
        yield with_reset(Problem("", placeholder(reset)), reset)


def placeholder(reset: Row) -> list[Message]:
    return [{"role": "user", "content": f"reset {json.dumps(reset, sort_keys=True)}", PLACEHOLDER: True}]


def with_reset(problem: Problem, reset: Row) -> Problem:
    return replace(problem, info=problem.info | {"seed": reset["seed"], "reset": reset})


def reset_of(problem: Problem) -> Row | None:
    reset = problem.info.get("reset")
    return reset if isinstance(reset, dict) and "seed" in reset else None


def reset_in(cells: Cells) -> Row | None:
    """From a row's columns `seed` and `reset`. It always has a seed, so that a group's episodes start alike."""
    seed, reset = cells.take(cells.find("seed")), parsed(cells.take(cells.find("reset")))
    if is_empty(seed) and is_empty(reset):
        return None
    if not isinstance(reset := {} if is_empty(reset) else reset, dict):
        raise UnusableRow("bad_cell", f'reset is {reset!r}, and not an object such as {{"level": 2}}')
    if cells.padded:
        reset = {name: value for name, value in reset.items() if value is not None}
    if not is_empty(seed) and "seed" in reset:
        raise UnusableRow("bad_cell", "the seed is given twice: as a column, and in reset")
    if is_empty(seed):
        seed = reset.get("seed", zlib.crc32(json.dumps(reset, sort_keys=True).encode()) // 2)
    # pandas writes a column with gaps as floats.
    if not (whole := re.fullmatch(r"(\d{1,100})(\.0*)?", str(seed).strip())):
        raise UnusableRow("bad_cell", f"the seed is {seed!r}, and not a whole number from 0 up")
    return dict(sorted((reset | {"seed": int(whole[1])}).items()))
