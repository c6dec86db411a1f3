"""Samples and a loss in, one update out. It knows no algorithm."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from workers.errors import StageError
from workers.models.logprobs import target_logprobs
from workers.models.policy import Policy
from workers.models.sample import Sample
from workers.training.losses import Loss
from workers.training.ranks import Ranks

# Above this many parameters, keeping every activation would nearly double the memory of a stage on a CPU.
LARGE_FOR_A_CPU = 1_000_000_000


class Learner:
    def __init__(
        self,
        policy: Policy,
        ranks: Ranks,
        weight_decay: float = 0.0,
        max_grad_norm: float = 1.0,
        gradient_checkpointing: bool | None = None,
    ) -> None:
        self.policy = policy
        self.ranks = ranks
        self.parameters = {name: tensor for name, tensor in policy.model.named_parameters() if tensor.requires_grad}
        self._max_grad_norm = max_grad_norm
        self._optimizer = torch.optim.AdamW(self.parameters.values(), weight_decay=weight_decay, fused=True)
        possible = policy.model.supports_gradient_checkpointing
        if gradient_checkpointing and not possible:
            raise StageError(f"{policy.source.id} does not support gradient checkpointing. Leave it unset.")
        short_of_memory = policy.device.type == "cuda" or policy.model.num_parameters() > LARGE_FOR_A_CPU
        if gradient_checkpointing or (gradient_checkpointing is None and short_of_memory and possible):
            policy.model.gradient_checkpointing_enable({"use_reentrant": False})

    def backward(self, samples: Sequence[Sample], loss: Loss, temperature: float = 1.0) -> dict[str, float]:
        """Find the gradient of the mean loss over all targets. Every rank is given all the samples of the step."""
        self._optimizer.zero_grad()
        targets = sum(len(sample.targets) for sample in samples)
        useful = sorted((sample for sample in samples if any(sample.weights)), key=lambda sample: sample.tokens)
        if not useful:
            return {"loss": 0.0, "grad_norm": 0.0}
        device = self.policy.device
        total, gap = torch.zeros((), device=device), torch.zeros((), device=device)
        with self._recomputing():
            for members, logprobs in target_logprobs(self.policy, self.ranks.share(useful), temperature):
                weights = logprobs.new_tensor([weight for sample in members for weight in sample.weights])
                sampled = logprobs.new_tensor([logprob for sample in members for logprob in sample.sampled_logprobs])
                part = loss(logprobs, weights, sampled).sum() / targets
                part.backward()  # type: ignore[no-untyped-call]
                total += part.detach()
                if len(sampled):
                    gap += (logprobs.detach() - sampled).abs().sum()

        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.ranks.add_up([total, gap, *(parameter.grad for parameter in self.parameters.values())])
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._max_grad_norm)
        figures = {"loss": total.item(), "grad_norm": norm.item()}
        if not all(map(math.isfinite, figures.values())):
            raise StageError(
                f"non-finite loss ({figures['loss']}, with gradient norm {figures['grad_norm']}). "
                "Lower the learning rate."
            )
        if drawn := sum(len(sample.sampled_logprobs) for sample in useful):
            figures["logprob_mismatch"] = gap.item() / drawn
        return figures

    def step(self, learning_rate: float) -> None:
        """Apply the gradient. Where `backward` had nothing to learn from, nothing moves, not even by momentum."""
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        weights = {name: parameter.detach() for name, parameter in self.parameters.items()}
        return {"weights": weights, "optimizer": self._optimizer.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        with torch.no_grad():
            for name, parameter in self.parameters.items():
                parameter.copy_(state["weights"][name])
        self._optimizer.load_state_dict(state["optimizer"])

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        """Layers checkpoint their activations only in training mode. Their insides stay out of it, and drop nothing."""
        modules = self.policy.model.modules()
        layers = [m for m in modules if isinstance(m, GradientCheckpointingLayer) and m.gradient_checkpointing]
        for layer in layers:
            layer.training = True
        try:
            yield
        finally:
            for layer in layers:
                layer.training = False
