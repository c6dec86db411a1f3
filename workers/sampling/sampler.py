"""What rollouts need from an engine that generates: token ids in, token ids out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol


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
