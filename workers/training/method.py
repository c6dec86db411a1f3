"""A way to train, as `fit` sees it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from workers.models.sample import Sample
from workers.training.losses import Loss


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    loss: Loss
    counts: dict[str, float]
    """Logged as `progress/<name>`, and added up over the run as `progress/total_<name>`."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    temperature: float = 1.0
    """The one at which the samples were drawn."""


class Method(ABC):
    """It says what to learn from at each step. Every rank has one, and makes the same calls on it but `conclude`."""

    name: str
    """Its stage, as the lineage of the trained model names it."""
    steps: int
    data_digest: str
    """Stands for the data, so that no run resumes from the checkpoint of another."""
    figures: dict[str, Any]
    """What the result says about the data."""

    def running(self, done: int, total_steps: int) -> AbstractContextManager[None]:
        """Holds what the steps need, such as an engine. The policy has the weights of step `done`."""
        return nullcontext()

    @abstractmethod
    def batch(self, step: int, totals: Mapping[str, float]) -> Batch:
        """The same on every rank."""

    def stop_reason(self) -> str | None:
        """Why there should be no further step. It is asked before each, and is the same on every rank."""
        return None

    def evaluates_at(self, step: int) -> bool:
        """Whether `review` will take long enough that a stop should not wait for it."""
        return False

    def review(self, step: int) -> dict[str, float | None]:
        """Further metrics, of the weights after `step`. It is called for step 0 too, and after every update."""
        return {}

    def state(self) -> dict[str, Any]:
        """What the next step depends on, besides the weights. Later steps must leave what is returned as it is."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        return None

    def conclude(self) -> dict[str, Any]:
        """Give the policy the weights that are to be saved. Returns further figures for the result."""
        return {}
