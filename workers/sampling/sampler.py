"""What rollouts need from an engine that generates: token ids in, token ids out."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

if TYPE_CHECKING:
    from workers.models.snapshots import TrainedWeights

Generation = tuple[list[int], list[float]]
"""What vLLM returns for one prompt: the tokens of its reply, and their log-probabilities."""
FINISH_REASONS = ("stop", "length")
"""Those of a reply that is whole, as far as the request allowed."""


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    seed: int
    """Decides the draws of this reply alone, so that no reply depends on what it is batched with."""


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    """The stop token is among them."""
    logprobs: list[float]
    """Under the distribution that was drawn from, temperature included. At temperature 0, under the model's own."""
    stop_reason: Literal["stop", "length"]


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        """One completion for each request, in order. Temperature 0 is greedy."""


@runtime_checkable
class StreamingSampler(Sampler, Protocol):
    def submit(self, request: Request, temperature: float) -> Future[Completion]:
        """Adds a request to those under way, and returns at once."""


class UpdatableSampler(Sampler, Protocol):
    has_own_weights: bool
    """False if it runs the policy itself, and so needs no `load`."""

    def load(self, weights: "TrainedWeights") -> None:
        """Sample with these weights from now on. They are a snapshot of the policy's."""
