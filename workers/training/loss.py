"""What a method asks the learner to minimise: terms, each of which is some samples and their loss."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from workers.models.devices import to_device
from workers.models.sample import Sample


@dataclass(frozen=True)
class Targets:
    """The tokens that carry loss in one micro-batch. Each tensor has an entry for each, sample after sample."""

    samples: Sequence[Sample]
    logprobs: torch.Tensor
    """Under the policy as it is now. The gradient flows through these."""
    recorded: dict[str, torch.Tensor] = field(default_factory=dict)

    @functools.cached_property
    def weights(self) -> torch.Tensor:
        return self.tensor(lambda sample: sample.weights)

    @functools.cached_property
    def sampled_logprobs(self) -> torch.Tensor:
        return self.tensor(lambda sample: sample.sampled_logprobs)

    @functools.cached_property
    def owners(self) -> torch.Tensor:
        """For each target, the place of its sample in `samples`."""
        places = [place for place, sample in enumerate(self.samples) for _ in sample.targets]
        return to_device(places, self.logprobs.device)

    def tensor(self, values_of: Callable[[Any], Iterable[float]]) -> torch.Tensor:
        """The samples' values, end to end. A method may keep its own in a subclass of `Sample`."""
        values = [value for sample in self.samples for value in values_of(sample)]
        return to_device(values, self.logprobs.device, self.logprobs.dtype)

    def sums(self, values: torch.Tensor) -> torch.Tensor:
        """From a value for each target to their sum in each sample."""
        return values.new_zeros(len(self.samples)).index_add(0, self.owners, values)

    def record(self, name: str, values: torch.Tensor) -> None:
        """The step's metrics get the mean of all the values that are recorded under this name."""
        self.recorded[name] = values.detach().float()


Loss = Callable[[Targets], torch.Tensor]
"""A loss for each target, sample or pair. The learner adds them up."""


@dataclass(frozen=True)
class Term:
    samples: Sequence[Sample]
    loss: Loss
    temperature: float = 1.0
    """Logits are divided by it before the loss."""
    divisor: float | None = None
    """What the summed loss is divided by. None is the number of targets."""
    together: int = 1
    """So many consecutive samples reach `loss` side by side and in order: 2 for pairs."""
    skips_unweighted: bool = True
    """Whether the loss is 0 where all the weights are, so that such samples need not be run."""

    def units(self) -> list[Sequence[Sample]]:
        """What must be run, each as the samples that stay together. Neighbours share the longest prefixes."""
        units = (self.samples[at : at + self.together] for at in range(0, len(self.samples), self.together))
        useful = (unit for unit in units if not self.skips_unweighted or any(any(each.weights) for each in unit))
        return sorted(useful, key=lambda unit: unit[0].tokens)
