"""Samples and a loss in, one update out. It knows no algorithm."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from workers.models.devices import advice_on_overflow, to_device
from workers.models.logprobs import target_logprobs
from workers.models.policy import Policy
from workers.models.sample import Sample
from workers.stage.errors import StageError
from workers.training.method import Loss, State
from workers.training.ranks import Ranks

# As in torch's GradScaler, which would drop the step that overflows. Here it is computed again at half the scale.
_FIRST_LOSS_SCALE, _STEPS_BEFORE_DOUBLING = 2.0**16, 100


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
        self._micro_batching = MicroBatching(policy, gradient_checkpointing)
        self._max_grad_norm = max_grad_norm
        self._optimizer = torch.optim.AdamW(self.parameters.values(), weight_decay=weight_decay, fused=True)
        # Small gradients would vanish in fp16.
        self._scales_loss = policy.dtype == torch.float16
        self._loss_scale, self._steps_at_scale = _FIRST_LOSS_SCALE if self._scales_loss else 1.0, 0

    def backward(self, samples: Sequence[Sample], loss: Loss, temperature: float = 1.0) -> dict[str, float]:
        """Find the gradient of the mean loss over all targets. Every rank is given all the samples of the step."""
        self._optimizer.zero_grad()
        targets = sum(len(sample.targets) for sample in samples)
        useful = sorted((sample for sample in samples if any(sample.weights)), key=lambda sample: sample.tokens)
        if not useful:
            return {"loss": 0.0, "grad_norm": 0.0}
        own = self.ranks.shard(useful)
        while True:
            sums = self._micro_batching.run(own, functools.partial(self._accumulate, own, loss, temperature, targets))
            total, gap, norm = self._reduce(sums)
            if math.isfinite(norm) or not math.isfinite(total) or self._loss_scale <= 1:
                break
            self._loss_scale, self._steps_at_scale = self._loss_scale / 2, 0
        if not (math.isfinite(total) and math.isfinite(norm)):
            raise StageError(
                f"non-finite loss ({total}, with gradient norm {norm}). Lower the learning rate."
                + advice_on_overflow(self.policy.dtype)
            )
        metrics = {"loss": total, "grad_norm": norm}
        if drawn := sum(len(sample.sampled_logprobs) for sample in useful):
            metrics["logprob_mismatch"] = gap / drawn
        if self._scales_loss:
            metrics["loss_scale"] = self._loss_scale
            self._steps_at_scale += 1
            if self._steps_at_scale % _STEPS_BEFORE_DOUBLING == 0:
                self._loss_scale *= 2
        return metrics

    def step(self, learning_rate: float) -> None:
        """Apply the gradient. Where `backward` had nothing to learn from, nothing moves, not even by momentum."""
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()

    def state_dict(self) -> State:
        weights = {name: parameter.detach() for name, parameter in self.parameters.items()}
        scaling = {"loss_scale": [self._loss_scale, self._steps_at_scale]} if self._scales_loss else {}
        return {"weights": weights, "optimizer": self._optimizer.state_dict(), **scaling}

    def load_state_dict(self, state: State) -> None:
        with torch.no_grad():
            for name, parameter in self.parameters.items():
                parameter.copy_(state["weights"][name])
        self._optimizer.load_state_dict(state["optimizer"])
        if self._scales_loss and "loss_scale" in state:
            self._loss_scale, self._steps_at_scale = state["loss_scale"]

    def load_optimizer(self, state: State) -> None:
        """Take the moments from another run's `state_dict`, which ended at these very weights. Settings stay ours."""
        theirs = state["weights"]
        if list(theirs) != list(self.parameters) or not all(
            torch.equal(parameter.detach().cpu(), theirs[name]) for name, parameter in self.parameters.items()
        ):
            raise ValueError("it belongs to other weights than the adapter's")
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["optimizer"]["state"]})

    def _accumulate(
        self, samples: Sequence[Sample], loss: Loss, temperature: float, targets: int, budget: int
    ) -> torch.Tensor:
        """This rank's gradient, from nothing. Returns its part of the loss, and of the gap to the sampler."""
        self._optimizer.zero_grad()
        device = self.policy.device
        sums = torch.zeros(2, device=device)
        for members, logprobs in target_logprobs(self.policy, samples, temperature, budget):
            weights = to_device([weight for sample in members for weight in sample.weights], device, logprobs.dtype)
            sampled = to_device(
                [value for sample in members for value in sample.sampled_logprobs], device, logprobs.dtype
            )
            part = loss(logprobs, weights, sampled).sum() / targets
            (part * self._loss_scale).backward()  # type: ignore[no-untyped-call]
            sums[0] += part.detach()
            if len(sampled):
                sums[1] += (logprobs.detach() - sampled).abs().sum()
        return sums

    def _reduce(self, sums: torch.Tensor) -> list[float]:
        """All-reduce, unscale and clip. Returns the sums and the gradient's norm, in one read."""
        gradients = []
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
        self.ranks.all_reduce([sums, *gradients])
        if self._scales_loss:
            for gradient in gradients:
                gradient /= self._loss_scale
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._max_grad_norm)
        return torch.cat([sums, norm[None]]).tolist()


# Above this many parameters, keeping every activation would nearly double the memory of a stage on a CPU.
LARGE_FOR_A_CPU = 1_000_000_000


class MicroBatching:
    """Chooses the size of a pass, and whether it checkpoints activations. Neither changes the update."""

    def __init__(self, policy: Policy, checkpointing: bool | None) -> None:
        """With None, `checkpointing` is chosen by what fits."""
        model, possible = policy.model, policy.model.supports_gradient_checkpointing
        if checkpointing and not possible:
            raise StageError(f"{policy.source.id} does not support gradient checkpointing. Leave it unset.")
        self._policy, self._footprint = policy, policy.footprint
        self._tokens, self._checkpointing = policy.micro_batch_tokens, checkpointing if possible else False
        self._layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
        self._room: int | None = None
        self._announced: tuple[int, bool] | None = None

    def run(self, samples: Sequence[Sample], passes: Callable[[int], torch.Tensor]) -> torch.Tensor:
        """Call `passes` with the tokens of a micro-batch, and again with less for as long as memory runs out."""
        contexts = [sample.context for sample in samples]
        while True:
            tokens, checkpointing = self._choose(max(map(len, contexts), default=0))
            try:
                with self._recomputing(checkpointing):
                    return passes(tokens)
            except torch.OutOfMemoryError:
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
            self._room = policy.claim_memory(self._footprint) - self._footprint.optimizer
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
