"""Samples and a loss in, one update out. It knows no algorithm."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from workers.models.devices import advice_on_overflow
from workers.models.logprobs import joint_logprobs, target_logprobs
from workers.models.policy import Policy
from workers.models.sample import Sample
from workers.models.sharding import local_part, own_rows
from workers.stage.errors import StageError
from workers.training.loss import Targets, Term
from workers.training.method import State
from workers.training.micro_batching import MicroBatching, in_chunks
from workers.training.ranks import Ranks

# As in torch's GradScaler, which would drop the step that overflows. Here it is computed again at half the scale.
_FIRST_LOSS_SCALE, _STEPS_BEFORE_DOUBLING = 2.0**16, 100

_Work = list[tuple[Term, Sequence[Sequence[Sample]]]]
"""Each term, with the units of it that are to be run."""


@dataclass
class _Totals:
    sums: torch.Tensor
    """Of the loss, and of the gap to the sampler."""
    recorded: dict[str, list[torch.Tensor]] = field(default_factory=lambda: defaultdict(list))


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
        self._in_model = {name: tensor for name, tensor in policy.model.named_parameters() if tensor.requires_grad}
        self.parameters = {name: _in_fp32(tensor) for name, tensor in self._in_model.items()}
        """What the optimizer updates: the trained weights, this rank's shards of them, or fp32 copies of them."""
        self._micro_batching = MicroBatching(policy, gradient_checkpointing, self._optimizer_bytes)
        self._max_grad_norm = max_grad_norm
        self._optimizer = torch.optim.AdamW(self.parameters.values(), weight_decay=weight_decay, fused=True)
        # Small gradients would vanish in fp16.
        self._scales_loss = policy.dtype == torch.float16
        self._loss_scale, self._steps_at_scale = _FIRST_LOSS_SCALE if self._scales_loss else 1.0, 0

    def backward(self, *terms: Term) -> dict[str, float]:
        """Find the gradient of the terms' sum. Every rank is given all the samples of the update."""
        self._zero_grad()
        work: _Work = [(term, units) for term in terms if (units := term.units())]
        if not work:
            return {"loss": 0.0, "grad_norm": 0.0}
        own: _Work = [(term, self.ranks.shard(units)) for term, units in work]
        while True:
            totals = self._micro_batching.run(
                [unit for _, units in own for unit in units], functools.partial(self._accumulate, own)
            )
            total, gap, norm = self._reduce(totals.sums)
            if math.isfinite(norm) or not math.isfinite(total) or self._loss_scale <= 1:
                break
            self._loss_scale, self._steps_at_scale = self._loss_scale / 2, 0
        if not (math.isfinite(total) and math.isfinite(norm)):
            raise StageError(
                f"non-finite loss ({total}, with gradient norm {norm}). Lower the learning rate."
                + advice_on_overflow(self.policy.dtype)
            )
        metrics = {"loss": total, "grad_norm": norm} | self._means(totals.recorded)
        if drawn := sum(len(sample.sampled_logprobs) for _, units in work for unit in units for sample in unit):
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
        self._zero_grad()
        self._update_model()

    def state_dict(self) -> State:
        """Of a sharded policy, this rank's part."""
        weights = {name: parameter.detach() for name, parameter in self.parameters.items()}
        scaling = {"loss_scale": [self._loss_scale, self._steps_at_scale]} if self._scales_loss else {}
        return {"weights": weights, "optimizer": self._optimizer.state_dict(), **scaling}

    def load_state_dict(self, state: State) -> None:
        """`state` may be whole or in any number of `shards`, however this policy is sharded."""
        parts = state.get("shards", [state])
        self._load_weights(parts)
        self._optimizer.load_state_dict(parts[0]["optimizer"] | {"state": self._moments(parts)})
        if self._scales_loss and "loss_scale" in parts[0]:
            self._loss_scale, self._steps_at_scale = parts[0]["loss_scale"]

    def load_optimizer(self, state: State) -> None:
        """Take the moments from another run's `state_dict`, which ended at these very weights. Settings stay ours."""
        parts = state.get("shards", [state])

        def is_ours(name: str) -> bool:
            theirs, ours = self._saved_weight(parts, name), self.parameters[name].detach().cpu()
            # Full weights were saved as they were computed with.
            return torch.equal(theirs, ours) or torch.equal(theirs.to(self.policy.dtype).float(), ours)

        if list(parts[0]["weights"]) != list(self.parameters) or not all(map(is_ours, self.parameters)):
            raise ValueError(
                "it belongs to other weights than the " + ("adapter's" if self.policy.adapter else "model's")
            )
        self._load_weights(parts)
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": self._moments(parts)})

    def _optimizer_bytes(self) -> int:
        copies = [self.parameters[name] for name, weight in self._in_model.items() if weight.dtype != torch.float32]
        moments = [moment for state in self._optimizer.state.values() for moment in state.values()]
        return sum(tensor.nbytes for tensor in (*copies, *moments))

    def _saved_weight(self, parts: Sequence[State], name: str) -> torch.Tensor:
        return own_rows([part["weights"][name] for part in parts], self._in_model[name])

    def _load_weights(self, parts: Sequence[State]) -> None:
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(self._saved_weight(parts, name))
        self._update_model()

    def _moments(self, parts: Sequence[State]) -> State:
        saved, in_model = [part["optimizer"]["state"] for part in parts], list(self._in_model.values())
        return {
            number: {
                name: value.clone()
                if name == "step"
                else own_rows([own[number][name] for own in saved], in_model[number])
                for name, value in moments.items()
            }
            for number, moments in saved[0].items()
        }

    def _update_model(self) -> None:
        for name, weight in self._in_model.items():
            if weight.dtype != torch.float32:
                weight.detach().copy_(self.parameters[name])

    def _zero_grad(self) -> None:
        for tensor in (*self._in_model.values(), *self.parameters.values()):
            tensor.grad = None

    def _accumulate(self, work: _Work, budget: int) -> _Totals:
        """This rank's gradient, from nothing."""
        self._zero_grad()
        totals = _Totals(torch.zeros(2, device=self.policy.device))
        with self.policy.dropping_out():
            for term, units in work:
                divisor = term.divisor or sum(len(sample.targets) for sample in term.samples)
                for targets in self._passes(term, units, budget):
                    part = term.loss(targets).sum() / divisor
                    (part * self._loss_scale).backward()  # type: ignore[no-untyped-call]
                    totals.sums[0] += part.detach()
                    if targets.samples[0].sampled_logprobs:
                        totals.sums[1] += (targets.logprobs.detach() - targets.sampled_logprobs).abs().sum()
                    for name, values in targets.recorded.items():
                        totals.recorded[name].append(values.flatten())
        return totals

    def _passes(self, term: Term, units: Sequence[Sequence[Sample]], budget: int) -> Iterator[Targets]:
        if term.together == 1:
            for members, logprobs in target_logprobs(
                self.policy, [unit[0] for unit in units], term.temperature, budget
            ):
                yield Targets(members, logprobs)
        else:
            for chunk in in_chunks(units, budget):
                yield Targets(chunk, joint_logprobs(self.policy, chunk, term.temperature, budget))

    def _reduce(self, sums: torch.Tensor) -> list[float]:
        """All-reduce, unscale and clip. Returns the sums and the gradient's norm, in one read."""
        sharding = self.policy.sharding
        if sharding:
            sharding.catch_up()  # Others' passes still add to this rank's shard of the gradient.
        gradients = []
        for name, parameter in self.parameters.items():
            found = self._in_model[name].grad
            parameter.grad = torch.zeros_like(parameter) if found is None else local_part(found)
            gradients.append(parameter.grad)
        if not sharding:
            self.ranks.all_reduce([sums, *gradients])
        if self._scales_loss:
            for gradient in gradients:
                gradient /= self._loss_scale
        norm = get_total_norm(gradients)
        if sharding:
            self.ranks.all_reduce([sums, square := norm.square()])
            norm = square.sqrt()
        clip_grads_with_norm_(self.parameters.values(), self._max_grad_norm, norm)
        return torch.cat([sums, norm[None]]).tolist()

    def _means(self, recorded: dict[str, list[torch.Tensor]]) -> dict[str, float]:
        own = [(name, torch.cat(parts)) for name, parts in recorded.items()]
        found = self.ranks.all_gather([(name, values.sum().item(), len(values)) for name, values in own])
        counts = {name: sum(count for other, _, count in found if other == name) for name, _, _ in found}
        return {
            name: sum(total for other, total, _ in found if other == name) / count
            for name, count in counts.items()
            if count
        }


def _in_fp32(weight: torch.Tensor) -> torch.Tensor:
    """What the optimizer updates for a weight. In 16 bits, most of an update would be rounded away."""
    if weight.dtype == torch.float32:
        return local_part(weight)
    weight.grad_dtype = torch.float32
    return weight.detach().float()
