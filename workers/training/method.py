"""What a training method gives the loop, and how it finds a step's data from the step alone."""

import functools
import hashlib
import json
import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from workers.data.problem import Problem
from workers.stage.files import JsonObject
from workers.stage.work import SAME, Guess

if TYPE_CHECKING:
    from workers.training.loss import Term

T = TypeVar("T")
Metrics = dict[str, float | None]
State = dict[str, Any]
"""What a checkpoint can hold: tensors, plain values, and containers of them."""


@dataclass(frozen=True)
class Batch:
    updates: list[list["Term"]]
    """The terms of each update that the step makes. Most steps make one, of one term."""
    counts: dict[str, float]
    """Logged as `progress/<name>`, and added up over the run as `progress/total_<name>`."""
    metrics: Metrics = field(default_factory=dict)


class Method(ABC):
    """Makes each step's batch. Every rank has one, and makes the same calls on it unless it says otherwise."""

    name: str
    """Stands in the lineage of the model that it trains."""
    steps: int
    data_digest: str
    """Identifies the data, so that no run resumes from the checkpoint of another."""
    summary: JsonObject
    """Keys for the stage's result, such as the number of rows."""
    result_metrics: tuple[str, ...] = ("loss",)
    """The metrics whose last value goes into the result."""

    @abstractmethod
    def batch(self, step: int, totals: Mapping[str, float]) -> Batch:
        """The same on every rank. `totals` has the sums of the earlier batches' counts."""

    def start(self, total_steps: int) -> None:
        """Called on the main rank once it is known that there is training to do."""
        return

    def discard_shorter_run(self) -> None:
        """Called on the main rank when a shorter run in the folder cannot be continued, so that training is afresh."""
        return

    def go_on(self, done: int, total_steps: int) -> Metrics:
        """Called before the first step. The state may be that of a shorter run, which ended after step `done`.

        It undoes what was done only because that step was the last. Returns the metrics that this changes in its row.
        """
        return {}

    def running(self, done: int, total_steps: int) -> AbstractContextManager[None]:
        """Holds what the steps need, such as an engine. The policy has the weights of step `done`."""
        return nullcontext()

    def progress(self, row: JsonObject) -> str:
        """What the log says of a step, given its row of metrics."""
        return f"loss {row['loss']:.4f}"

    def stop_reason(self) -> str | None:
        """Why there should be no further step. It is asked before each, and is the same on every rank."""
        return None

    def missed_evaluation(self, step: int) -> bool:
        """Whether a limit left nothing for the evaluation after `step`. Asked on the main rank, at the end."""
        return False

    def evaluates_at(self, step: int) -> bool:
        """Whether `after_step` will take long enough that a stop should not wait for it."""
        return False

    def after_step(self, step: int) -> Metrics:
        """Further metrics, of the weights after `step`. It is called for step 0 too."""
        return {}

    def uncapped_factors(self, step_seconds: float) -> tuple[Guess, Guess]:
        """By what the time of a step, and of an evaluation, would be multiplied without the budget's caps."""
        return SAME, SAME

    def state_dict(self) -> State:
        """What the next step depends on, besides the weights. Later steps must leave what is returned as it is."""
        return {}

    def load_state_dict(self, state: State) -> None:
        return None

    def finish(self) -> JsonObject:
        """On the main rank, give the policy the weights that are to be saved. Returns further keys for the result."""
        return {}


def batch_at(items: Sequence[T], size: int, seed: int, step: int) -> list[T]:
    """The items of a step, counted from 1, out of endless shuffled epochs. Resuming needs no other position."""
    places = (divmod(place, len(items)) for place in range((step - 1) * size, step * size))
    return [items[_shuffled(len(items), seed, epoch)[index]] for epoch, index in places]


def data_digest(problems: Sequence[Problem]) -> str:
    """A hash of the problems in their order, which is what gives a step its meaning."""
    hashed = hashlib.sha256()
    for problem in problems:
        hashed.update(json.dumps([problem.messages, problem.answer, problem.demonstration], sort_keys=True).encode())
    return hashed.hexdigest()[:16]


@functools.lru_cache(maxsize=32)
def _shuffled(length: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(length), length)
