"""The policy as it was before training, for a KL penalty or as its own teacher."""

from collections.abc import Sequence

import torch

from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy
from workers.models.sample import Sample
from workers.models.sharding import local_part
from workers.models.snapshots import frozen_copy


class Reference:
    """A frozen copy. A sharded policy cannot be copied, so its starting shards are swapped in during each call."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy if policy.sharding else frozen_copy(policy)
        trained = [local_part(weight) for weight in self._policy.model.parameters() if weight.requires_grad]
        self._shards = [(shard, shard.clone()) for shard in trained]

    def logprobs(self, samples: Sequence[Sample], temperature: float = 1.0) -> list[torch.Tensor]:
        """As `logprobs_by_sample`. Every rank calls it, with its own samples or none."""
        self._exchange_shards()
        found = logprobs_by_sample(self._policy, samples, temperature)
        self._exchange_shards()
        return found

    def _exchange_shards(self) -> None:
        if self._policy.sharding:
            self._policy.sharding.catch_up()  # A slower rank still needs the shards that are in place.
        for in_model, aside in self._shards:
            held = in_model.clone()
            in_model.copy_(aside)
            aside.copy_(held)
