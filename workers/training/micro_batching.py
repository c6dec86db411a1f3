"""Chooses the size of a training pass, and whether it checkpoints activations. Neither changes the update."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from workers.models.policy import Policy
from workers.models.sample import Sample
from workers.stage.errors import StageError

T = TypeVar("T")
# Above this many parameters, keeping every activation would nearly double the memory of a stage on a CPU.
LARGE_FOR_A_CPU = 1_000_000_000


def in_chunks(units: Sequence[Sequence[Sample]], budget: int) -> Iterator[list[Sample]]:
    """The samples of as many whole units as `budget` tokens hold, and of one at least."""
    chunk: list[Sample] = []
    held = 0
    for unit in units:
        if chunk and held + _tokens(unit) > budget:
            yield chunk
            chunk, held = [], 0
        chunk += unit
        held += _tokens(unit)
    if chunk:
        yield chunk


def _tokens(unit: Sequence[Sample]) -> int:
    return sum(len(sample.context) for sample in unit)


class MicroBatching:
    def __init__(self, policy: Policy, checkpointing: bool | None, optimizer_held: Callable[[], int]) -> None:
        """With None, `checkpointing` is chosen by what fits. `optimizer_held` gives the bytes that exist already."""
        model, possible = policy.model, policy.model.supports_gradient_checkpointing
        if checkpointing and not possible:
            raise StageError(f"{policy.source.id} does not support gradient checkpointing. Leave it unset.")
        self._policy, self._footprint = policy, policy.footprint
        self._tokens, self._checkpointing = policy.micro_batch_tokens, checkpointing if possible else False
        self._layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
        self._optimizer_held = optimizer_held
        self._room: int | None = None
        self._announced: tuple[int, bool] | None = None

    def run(self, units: Sequence[Sequence[Sample]], passes: Callable[[int], T]) -> T:
        """Call `passes` with the tokens of a micro-batch, and again with less for as long as memory runs out."""
        contexts = [sample.context for unit in units for sample in unit]
        while True:
            tokens, checkpointing = self._choose(max(map(_tokens, units), default=0))
            try:
                with self._recomputing(checkpointing):
                    return passes(tokens)
            except torch.OutOfMemoryError as error:
                if self._policy.sharding:  # The other ranks are waiting in the middle of that pass.
                    error.add_note(f"Set micro_batch_tokens below {tokens} and gradient_checkpointing, or add GPUs.")
                    raise
                if halved := self._policy.halve_token_budget(contexts, tokens):
                    self._tokens = halved
                    if checkpointing:  # Or the smaller pass might be taken to fit without it.
                        self._checkpointing = True
                elif self._checkpointing is None and not checkpointing:
                    print("Out of memory on one sequence: trying gradient checkpointing", flush=True)
                    self._checkpointing = True
                else:
                    raise

    def _choose(self, longest: int) -> tuple[int, bool]:
        policy = self._policy
        if self._footprint is None:
            is_short = policy.device.type == "cuda" or policy.model.num_parameters() > LARGE_FOR_A_CPU
            return self._tokens or policy.token_budget, is_short if self._checkpointing is None else self._checkpointing
        if self._room is None:  # Only now has a sampler taken its part.
            self._room = policy.claim_memory(self._footprint, self._optimizer_held()) - self._footprint.optimizer
        chosen = self._footprint.micro_batch(self._room, longest, self._tokens, self._checkpointing)
        if chosen != self._announced:
            self._announced = chosen
            how = "with" if chosen[1] else "without"
            print(f"Training up to {chosen[0]} tokens a micro-batch, {how} gradient checkpointing", flush=True)
        return chosen

    @contextmanager
    def _recomputing(self, wanted: bool) -> Iterator[None]:
        """Layers checkpoint their activations only in training mode. Their insides stay out of it, and drop nothing."""
        if wanted and not self._policy.model.is_gradient_checkpointing:
            self._policy.model.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in self._layers:
            layer.training = wanted
        try:
            yield
        finally:
            for layer in self._layers:
                layer.training = False
