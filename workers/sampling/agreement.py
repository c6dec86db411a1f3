"""Proves that an engine samples the policy. vLLM passes over adapter weights that it cannot place, without an error."""

import torch

from workers.models.logprobs import target_logprobs
from workers.models.policy import Policy
from workers.models.sample import Sample
from workers.models.twin import set_weights, snapshot, twin
from workers.sampling.sampler import Request, UpdatableSampler
from workers.stage.errors import StageError

# High, so that even a confident model draws tokens whose log-probabilities tell models apart.
_TEMPERATURE = 2.0
# Far above what bf16 explains.
_LARGEST_GAP = 0.25
_USUAL_STRENGTH = 8.0  # rank 16, alpha 32


def check_agreement(sampler: UpdatableSampler, policy: Policy, advice: str) -> float:
    """Sample with a disturbed adapter, since a new one changes nothing. Returns the mean gap in log-probability."""
    probe = policy
    if policy.adapter:
        probe, draws = twin(policy), torch.Generator().manual_seed(0)
        config = policy.adapter.peft_config["default"]
        # The disturbance's effect grows with alpha / sqrt(r). It must stand out from bf16's noise at any rank.
        size = 0.02 * max(1.0, _USUAL_STRENGTH * config.r**0.5 / config.lora_alpha)
        weights = {
            name: tensor + size * torch.randn(tensor.shape, generator=draws).to(tensor) if "lora_B" in name else tensor
            for name, tensor in snapshot(policy).items()
        }
        set_weights(probe, weights)
        sampler.load(weights)
    prompt = policy.renderer.prompt([{"role": "user", "content": "Hi"}])[-(policy.max_length // 2) :]
    requests = [Request(prompt, min(8, policy.max_length - len(prompt)), seed) for seed in range(4)]
    samples = [
        Sample(prompt + reply.tokens, [len(prompt) + at for at in range(len(reply.tokens))], [], reply.logprobs)
        for reply in sampler.sample(requests, _TEMPERATURE)
    ]
    gap = _gap(probe, samples, _TEMPERATURE)
    if _gap(probe, samples, 1.0) < gap / 2:
        fault = "its log-probabilities leave out the temperature"
    elif gap > _LARGEST_GAP or (policy.adapter and _gap(policy, samples, _TEMPERATURE) < 2 * gap):
        fault = "it has other weights, or does not apply the adapter"
    else:
        return gap
    raise StageError(
        f"vLLM does not sample {policy.source.id} as we compute it (mean gap {gap:.3g}): {fault}. {advice}"
    )


def _gap(policy: Policy, samples: list[Sample], temperature: float) -> float:
    with torch.no_grad():
        gaps = [
            logprobs - logprobs.new_tensor([value for sample in members for value in sample.sampled_logprobs])
            for members, logprobs in target_logprobs(policy, samples, temperature)
        ]
    return torch.cat(gaps).abs().mean().item()
