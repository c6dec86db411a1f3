"""Checks that an engine samples the policy. vLLM skips adapter weights that it cannot place, without an error."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import distributed

from workers.models.logprobs import target_logprobs
from workers.models.policy import Policy
from workers.models.sample import Sample
from workers.models.snapshots import TrainedWeights, set_weights, snapshot
from workers.sampling.sampler import Request, UpdatableSampler
from workers.stage.errors import StageError

# High, so that even a confident model draws tokens whose log-probabilities tell models apart.
_PROBE_TEMPERATURE = 2.0
# Far above what bf16 explains.
_MAX_MISMATCH = 0.25
_DEFAULT_ALPHA_PER_ROOT_RANK = 8.0  # Rank 16, alpha 32.


def check_agreement(sampler: UpdatableSampler, policy: Policy, advice: str) -> float:
    """Give the sampler the policy's weights, and fail unless it samples them. Returns the mean gap in log-probability.

    An adapter is perturbed first, since a new one changes nothing. Every rank of a sharded policy calls it.
    """
    weights = snapshot(policy) if policy.adapter or policy.tuning == "full" else {}
    probe = _perturbed(policy, weights) if policy.adapter else weights
    with failing_together(policy):
        if probe:
            sampler.load(probe)
        samples = _draw(sampler, policy)
    with _computing_with(policy, probe, weights):
        gap, untempered = (_mismatch(policy, samples, temperature) for temperature in (_PROBE_TEMPERATURE, 1.0))
    with failing_together(policy):
        fault = None
        if untempered < gap / 2:
            fault = "its log-probabilities leave out the temperature"
        elif gap > _MAX_MISMATCH or (policy.adapter and _mismatch(policy, samples, _PROBE_TEMPERATURE) < 2 * gap):
            fault = "it has other weights" + ", or does not apply the adapter" * bool(policy.adapter)
        if fault:
            raise StageError(
                f"vLLM does not sample {policy.source.id} as we compute it (mean gap {gap:.3g}): {fault}. {advice}"
            )
        if policy.adapter:
            sampler.load(weights)
    return gap


@contextmanager
def failing_together(policy: Policy) -> Iterator[None]:
    """A `StageError` on one rank of a sharded policy is raised on all, or the others would wait for it for ever."""
    if not policy.sharding:
        yield
        return
    failure = None
    try:
        yield
    except StageError as error:
        failure = error
    policy.sharding.catch_up()
    causes: list[str | None] = [None] * policy.sharding.shards
    distributed.all_gather_object(causes, failure and f"on rank {distributed.get_rank()}, {failure}")
    if cause := next(filter(None, causes), None):
        raise failure or StageError(cause)


def _perturbed(policy: Policy, weights: TrainedWeights) -> TrainedWeights:
    config, rng = policy.adapter.peft_config["default"], torch.Generator().manual_seed(0)
    # The perturbation's effect grows with alpha / sqrt(r). It must stand out from bf16's noise at any rank.
    size = 0.02 * max(1.0, _DEFAULT_ALPHA_PER_ROOT_RANK * config.r**0.5 / config.lora_alpha)
    size /= config.r**0.5 if config.use_rslora else 1
    return {
        name: tensor + size * torch.randn(tensor.shape, generator=rng).to(tensor) if "lora_B" in name else tensor
        for name, tensor in weights.items()
    }


@contextmanager
def _computing_with(policy: Policy, probe: TrainedWeights, own: TrainedWeights) -> Iterator[None]:
    """In place, since a sharded policy cannot be copied."""
    if probe is own:
        yield
        return
    set_weights(policy, probe)
    try:
        yield
        if policy.sharding:
            policy.sharding.catch_up()  # A slower rank still needs the shards that are in place.
    finally:
        set_weights(policy, own)


def _draw(sampler: UpdatableSampler, policy: Policy) -> list[Sample]:
    prompt = policy.renderer.prompt([{"role": "user", "content": "Hi"}])[-(policy.max_length // 2) :]
    requests = [Request(prompt, min(8, policy.max_length - len(prompt)), seed) for seed in range(4)]
    return [
        Sample(prompt + reply.tokens, [len(prompt) + at for at in range(len(reply.tokens))], [], reply.logprobs)
        for reply in sampler.sample(requests, _PROBE_TEMPERATURE)
    ]


def _mismatch(policy: Policy, samples: list[Sample], temperature: float) -> float:
    with torch.no_grad():
        gaps = [
            logprobs - logprobs.new_tensor([value for sample in members for value in sample.sampled_logprobs])
            for members, logprobs in target_logprobs(policy, samples, temperature)
        ]
    return torch.cat(gaps).abs().mean().item()
