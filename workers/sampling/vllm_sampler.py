"""Sampling with vLLM. Each version of the policy is an unmerged LoRA adapter: a merge in bf16 would erase an update."""

import copy
import math
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import save_file

from workers.models.adapters import AdapterWeights, clone_adapter, named_as_in_checkpoint, set_weights, snapshot
from workers.models.logprobs import target_logprobs
from workers.models.policy import Policy
from workers.models.sample import Sample
from workers.sampling.sampler import Completion, Generation, Request, UpdatableSampler
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

# High, so that even a confident model draws tokens whose log-probabilities tell models apart.
_PROBE_TEMPERATURE = 2.0
# Far above what bf16 explains.
_MAX_MISMATCH = 0.25
_DEFAULT_ALPHA_PER_ROOT_RANK = 8.0  # Rank 16, alpha 32.


class Engine(Protocol):
    @property
    def needs_files(self) -> bool:
        """Whether an adapter's files must outlast `close`."""

    def start(self) -> None: ...

    def load(self, name: str, folder: Path) -> None:
        """Sample with this adapter from now on, and let go of the last."""

    def sample(self, prompts: list[list[int]], parameters: list[JsonObject]) -> list[Generation]:
        """`parameters` are the arguments of vLLM's `SamplingParams`, for each prompt."""

    def close(self) -> None: ...


class VllmSampler:
    def __init__(self, engine: Engine, policy: Policy, folder: Path, owner: str) -> None:
        """Adapters reach the engine through `folder`, under names that start with `owner`."""
        self._engine, self._policy, self._folder, self._owner = engine, policy, folder, owner

    def load(self, weights: AdapterWeights) -> None:
        # Other stages may share the engine's batches and cache.
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise StageError("the adapter has non-finite weights. If it was being trained, lower the learning rate.")
        # vLLM keys its weights and its prefix cache on an adapter's name and path, so neither is ever used again.
        name = f"{self._owner}-{uuid.uuid4().hex[:12]}"
        config = copy.copy(self._policy.adapter.peft_config["default"])
        config.save_pretrained(str(self._folder / name))
        tensors = {key: tensor.contiguous() for key, tensor in named_as_in_checkpoint(self._policy, weights).items()}
        save_file(tensors, self._folder / name / "adapter_model.safetensors")
        self._engine.load(name, self._folder / name)
        for path in self._folder.iterdir():
            if path.name != name:
                shutil.rmtree(path, ignore_errors=True)

    def sample(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        stop_ids = self._policy.renderer.stop_ids
        common = {"temperature": temperature, "logprobs": 0, "stop_token_ids": sorted(stop_ids), "ignore_eos": True}
        # A server would fill these in from the model's generation config.
        common |= {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
        common |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
        replies = self._engine.sample(
            [request.prompt for request in requests],
            [common | {"max_tokens": request.max_tokens, "seed": request.seed} for request in requests],
        )
        if not all(value is not None and math.isfinite(value) for _, logprobs in replies for value in logprobs):
            raise StageError("the model gave non-finite logits. If it was being trained, lower the learning rate.")
        return [
            Completion(tokens, scores, "stop" if tokens[-1] in stop_ids else "length") for tokens, scores in replies
        ]


def check_agreement(sampler: UpdatableSampler, policy: Policy, advice: str) -> float:
    """Fail unless the engine samples the policy: vLLM skips adapter weights that it cannot place, without an error.

    The adapter is perturbed, since a new one changes nothing. Returns the mean mismatch in log-probability.
    """
    probe = policy
    if policy.adapter:
        probe, rng = clone_adapter(policy), torch.Generator().manual_seed(0)
        config = policy.adapter.peft_config["default"]
        # The perturbation's effect grows with alpha / sqrt(r). It must stand out from bf16's noise at any rank.
        size = 0.02 * max(1.0, _DEFAULT_ALPHA_PER_ROOT_RANK * config.r**0.5 / config.lora_alpha)
        weights = {
            name: tensor + size * torch.randn(tensor.shape, generator=rng).to(tensor) if "lora_B" in name else tensor
            for name, tensor in snapshot(policy).items()
        }
        set_weights(probe, weights)
        sampler.load(weights)
    prompt = policy.renderer.prompt([{"role": "user", "content": "Hi"}])[-(policy.max_length // 2) :]
    requests = [Request(prompt, min(8, policy.max_length - len(prompt)), seed) for seed in range(4)]
    samples = [
        Sample(prompt + reply.tokens, [len(prompt) + at for at in range(len(reply.tokens))], [], reply.logprobs)
        for reply in sampler.sample(requests, _PROBE_TEMPERATURE)
    ]
    gap = _logprob_mismatch(probe, samples, _PROBE_TEMPERATURE)
    if _logprob_mismatch(probe, samples, 1.0) < gap / 2:
        fault = "its log-probabilities leave out the temperature"
    elif gap > _MAX_MISMATCH or (policy.adapter and _logprob_mismatch(policy, samples, _PROBE_TEMPERATURE) < 2 * gap):
        fault = "it has other weights, or does not apply the adapter"
    else:
        return gap
    raise StageError(
        f"vLLM does not sample {policy.source.id} as we compute it (mean gap {gap:.3g}): {fault}. {advice}"
    )


def _logprob_mismatch(policy: Policy, samples: list[Sample], temperature: float) -> float:
    with torch.no_grad():
        gaps = [
            logprobs - logprobs.new_tensor([value for sample in members for value in sample.sampled_logprobs])
            for members, logprobs in target_logprobs(policy, samples, temperature)
        ]
    return torch.cat(gaps).abs().mean().item()
