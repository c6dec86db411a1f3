"""The cross-entropy on demonstrations that `rl.imitation_weight` adds to each update."""

import math
from collections.abc import Sequence

import torch

from workers.data.problem import Problem
from workers.methods.rl.settings import RlSettings
from workers.methods.sft import cross_entropy
from workers.models.policy import Policy
from workers.stage.errors import StageError
from workers.training.loss import Targets, Term
from workers.training.method import batch_at


class Imitation:
    def __init__(self, settings: RlSettings, policy: Policy, problems: Sequence[Problem]) -> None:
        rendered = [samples for each in problems if (samples := policy.renderer.samples_of(each, policy.max_length))]
        self._rows = [row for row in rendered if all(len(sample.tokens) <= policy.max_length for sample in row)]
        too_long = f"longer than {policy.max_length} tokens"
        if not self._rows:
            raise StageError(f"every demonstration is {too_long}. Raise rl.max_length, or unset rl.imitation_weight.")
        self.notes = [f"For imitation: {note}" for note in policy.renderer.counted_notes(len(problems))]
        if left_out := len(rendered) - len(self._rows):
            self.notes.append(f"Imitation left out {left_out} of {len(rendered)} demonstrations: {too_long}")
        size = settings.imitation_batch_size or math.ceil(settings.groups_in_a_batch / settings.minibatches)
        self._size, self._settings = min(size, len(self._rows)), settings

    def term(self, update: int) -> Term:
        """`update` counts from 1 over the whole run."""
        rows = batch_at(self._rows, self._size, self._settings.seed, update)
        samples = [sample for row in rows for sample in row]
        targets = sum(len(sample.targets) for sample in samples)
        return Term(samples, _logged_cross_entropy, divisor=targets / self._settings.imitation_weight)


def _logged_cross_entropy(targets: Targets) -> torch.Tensor:
    losses = cross_entropy(targets)
    targets.record("imitation_loss", losses)
    return losses
