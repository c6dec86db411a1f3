"""Tells the orchestrator how much work a stage did in how long, and how much it would do without the budget's caps.

The file is outside the stage's folder, so no time is in a result. docs/reference/plan.md has the format.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from workers.stage.files import FORMAT_VERSION, write_json

_CAPS = ("step_cap", "problem_cap", "token_cap", "dry_run")


class Guess(NamedTuple):
    least: float
    likely: float
    most: float

    @staticmethod
    def exactly(value: float) -> "Guess":
        return Guess(value, value, value)

    @staticmethod
    def of(rising: Callable[..., float], *guesses: "Guess") -> "Guess":
        """The value of a function that rises with each of its arguments."""
        return Guess(*map(rising, *guesses))

    def times(self, factor: float) -> "Guess":
        return Guess(*(value * factor for value in self))


SAME = Guess.exactly(1)


@dataclass(frozen=True)
class Work:
    name: str
    seconds: float
    done: float
    """The units that took those seconds."""
    uncapped: Guess
    """To how many such units the work would come without the caps."""
    total: float | None = None
    """The units of the whole run, if an attempt that resumed did only some."""
    grows: str | None = None
    """The setting to which the units are proportional."""


def report_work(parts: Iterable[Work] = (), *, shortened: bool = False) -> None:
    """Without parts, the caps do not change the stage's time. `shortened`: they left later stages less to work on."""
    if path := os.environ.get("ORCHESTRATOR_WORK_FILE"):
        about = {"schema_version": FORMAT_VERSION, "caps": _CAPS, "shortened": shortened}
        with suppress(OSError):  # The result is worth more than the next estimate.
            write_json(Path(path), about | {"work": [asdict(part) for part in parts if part.done]})
