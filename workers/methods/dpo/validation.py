"""SFT's validation, with the preference loss for its val/loss, and the implicit rewards beside it."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from workers.methods.dpo.rows import Rows
from workers.methods.sft_validation import Validator
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy
from workers.stage.errors import StageError
from workers.training.loss import Targets, Term
from workers.training.method import Metrics
from workers.training.ranks import Ranks

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.methods.dpo.settings import DpoSettings

_MEASURED = ("rewards/accuracy", "rewards/margin", "rewards/chosen", "rewards/rejected")


class PreferenceValidator(Validator):
    def __init__(
        self, settings: "DpoSettings", policy: Policy, ranks: Ranks, terms_of: Callable[[Rows], list[Term]], held: Rows
    ) -> None:
        super().__init__(settings, policy, ranks, [sample for row in held.rows for sample in row])
        self._terms_of, self._held = terms_of, held
        self._rewards: dict[str, float] = {}

    def go_on(self, done: int, total_steps: int) -> Metrics:
        withdrawn = super().go_on(done, total_steps)
        return withdrawn and withdrawn | {f"val/{name}": None for name in _MEASURED}

    def after_step(self, step: int) -> Metrics:
        self._rewards = {}
        return super().after_step(step) | {f"val/{name}": self._rewards.get(name) for name in _MEASURED}

    def _loss(self) -> float:
        """Each rank scores its part, and all of them then compute the loss as training does."""
        own = logprobs_by_sample(self._policy, self._ranks.shard(self._samples))
        logprobs = dict(
            zip(map(id, self._samples), self._ranks.all_gather([part.tolist() for part in own]), strict=True)
        )
        loss, recorded = 0.0, defaultdict[str, list[float]](list)
        for term in self._terms_of(self._held):
            targets = Targets(term.samples, torch.tensor([x for sample in term.samples for x in logprobs[id(sample)]]))
            loss += term.loss(targets).sum().item() / len(self._held.rows)
            for name, values in targets.recorded.items():
                recorded[name] += values.tolist()
        if not math.isfinite(loss):
            raise StageError("non-finite loss on the validation rows. Lower the learning rate.")
        self._rewards = {name: sum(values) / len(values) for name, values in recorded.items() if values}
        return loss
