"""Gives the function of `rl.loss` its tokens, checks what the user's returns, and applies the importance weight."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from workers.methods.rl.functions import Function
from workers.models.sample import Sample
from workers.training.loss import Targets, Term


@dataclass(frozen=True)
class Rescored(Sample):
    """An episode's sample, with its targets' log-probabilities under other weights. Each is empty if not needed."""

    old_logprobs: list[float] = field(default_factory=list)
    reference_logprobs: list[float] = field(default_factory=list)
    teacher_logprobs: list[float] = field(default_factory=list)


@dataclass
class MicroBatchTokens:
    """The `Tokens` of all the episodes of a micro-batch. A tensor goes to the device only if the loss reads it."""

    targets: Targets
    mean_length: float
    against_sampler: bool = True
    records: bool = False
    has_given_advantages: bool = False

    @property
    def logprobs(self) -> torch.Tensor:
        return self.targets.logprobs

    @property
    def sampled_logprobs(self) -> torch.Tensor:
        return self.targets.sampled_logprobs

    @property
    def advantages(self) -> torch.Tensor:
        self.has_given_advantages = True
        return self.targets.weights

    @functools.cached_property
    def old_logprobs(self) -> torch.Tensor:
        if self.against_sampler:
            return self.sampled_logprobs
        kept = self.targets.tensor(lambda sample: sample.old_logprobs)
        return kept if len(kept) else self.logprobs.detach()  # In a step's only update, the weights have not moved.

    @functools.cached_property
    def reference_logprobs(self) -> torch.Tensor:
        return self._rescored("reference_logprobs", "rl.kl_weight")

    @functools.cached_property
    def teacher_logprobs(self) -> torch.Tensor:
        return self._rescored("teacher_logprobs", "rl.teacher or rl.teacher_context")

    @functools.cached_property
    def lengths(self) -> torch.Tensor:
        return self.targets.tensor(lambda sample: [len(sample.targets)] * len(sample.targets))

    def episode_mean(self, values: torch.Tensor) -> torch.Tensor:
        return self.targets.sums(values.float()).index_select(0, self.targets.owners) / self.lengths

    def record(self, name: str, values: torch.Tensor) -> None:
        if self.records:
            self.targets.record(f"loss/{name}", values)

    def _rescored(self, name: str, setting: str) -> torch.Tensor:
        if not len(found := self.targets.tensor(lambda sample: getattr(sample, name))):
            raise LookupError(f"there are no {name}. Set {setting}")
        return found


@dataclass
class PolicyLoss:
    function: Function
    importance_cap: float | None
    records: bool
    """Whether what the function records is logged."""
    reads_advantages: bool | None = None
    """Whether the user's function ever has. None until it is called."""

    def term(self, samples: Sequence[Sample], temperature: float) -> Term:
        mean_length = sum(len(sample.targets) for sample in samples) / max(1, len(samples))
        loss = functools.partial(self._loss, mean_length=mean_length)
        return Term(samples, loss, temperature, skips_unweighted=self.function.is_built_in)

    def _loss(self, targets: Targets, mean_length: float) -> torch.Tensor:
        tokens = MicroBatchTokens(targets, mean_length, self.importance_cap is None, self.records)
        losses: torch.Tensor = self.function(tokens) if self.function.is_built_in else self._checked(tokens)
        if self.importance_cap is None or "importance_cap" in self.function.arguments:
            return losses
        weights = (tokens.old_logprobs - tokens.sampled_logprobs).exp()
        targets.record("importance_capped", weights > self.importance_cap)
        return losses * weights.clamp(max=self.importance_cap)

    def _checked(self, tokens: MicroBatchTokens) -> torch.Tensor:
        """The user's loss, in a form where each token's entry carries that token's gradient, and so can be weighted."""
        fixed = tokens.logprobs.detach()
        leaf = fixed.clone().requires_grad_()
        losses = self._by_episode(tokens, leaf)
        gradient = torch.autograd.grad(losses.sum(), leaf)[0] if losses.requires_grad else torch.zeros_like(fixed)
        # Log-probabilities that are not finite are the model's fault, which the learner reports.
        if fixed.isfinite().all() and not torch.cat([losses, gradient]).isfinite().all():
            raise self.function.fault(
                f"has a {'gradient' if losses.isfinite().all() else 'value'} that is not finite. "
                "Look for a division by 0, the log or root of 0, or an exp that overflows."
            )
        return losses.detach() + gradient * (tokens.logprobs - fixed)

    def _by_episode(self, whole: MicroBatchTokens, logprobs: torch.Tensor) -> torch.Tensor:
        """The user's function gets one episode at a time, so that no reduction in it can see the micro-batch."""
        samples, losses, recorded = whole.targets.samples, [], defaultdict(list)
        for sample, part in zip(samples, torch.split(logprobs, [len(each.targets) for each in samples]), strict=True):
            own = MicroBatchTokens(Targets([sample], part), whole.mean_length, whole.against_sampler, records=True)
            losses.append(self._for_each_token(self.function(own), len(part), whole.mean_length))
            self.reads_advantages = self.reads_advantages or own.has_given_advantages
            for name, values in own.targets.recorded.items():
                recorded[name].append(values.flatten().to(part.device))
        for name, parts in recorded.items():
            whole.targets.record(name, torch.cat(parts))
        return torch.cat(losses)

    def _for_each_token(self, loss: object, length: int, mean_length: float) -> torch.Tensor:
        if not isinstance(loss, torch.Tensor) or loss.shape not in ((), (length,)):
            found = f"the shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"{loss!r:.60}"
            raise self.function.fault(
                f"returned {found} for an episode of {length} tokens. "
                "Return a tensor with a loss for each token, or a scalar tensor for the episode."
            )
        if not loss.requires_grad and loss.any():
            raise self.function.fault(
                "returned a loss with no gradient. Compute it from tokens.logprobs, with no detach() or item(). "
                "To leave an episode out, return zeros."
            )
        return loss if loss.ndim else (loss * (mean_length / length)).expand(length)
