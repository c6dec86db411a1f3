"""Opens the sampler that a stage's settings ask for."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from workers.models.policy import Policy
from workers.models.twin import snapshot
from workers.sampling.agreement import check_agreement
from workers.sampling.sampler import UpdatableSampler
from workers.sampling.settings import EngineSettings, has_vllm
from workers.sampling.transformers_sampler import TransformersSampler, TwinSampler
from workers.sampling.vllm_engine import LocalEngine, Placement, engine_arguments, engine_environment, memory_share
from workers.sampling.vllm_sampler import Engine, VllmSampler
from workers.sampling.vllm_server import HOW_TO_SERVE, Server

_SHARED = Placement()
# The rest of vLLM's memory is for activations and the cache.
_MOST_FOR_WEIGHTS = 0.7


def chosen_name(settings: EngineSettings, policy: Policy, placement: Placement = _SHARED) -> str:
    """What a result records: transformers, vllm or vllm_server."""
    weights_share = 0.0
    if policy.device.type == "cuda":
        weights = sum(tensor.nbytes for tensor in policy.model.parameters())
        weights_share = weights / torch.cuda.get_device_properties(policy.device).total_memory
    return sampler_name(settings, policy.device.type, placement, weights_share)


def sampler_name(
    settings: EngineSettings, device_type: str, placement: Placement = _SHARED, weights_share: float = 0.0
) -> str:
    """`weights_share` is the part of the GPU's memory that one copy of the weights takes."""
    if settings.vllm_url:
        return "vllm_server"
    if settings.sampler != "auto":
        return settings.sampler
    fits = weights_share < _MOST_FOR_WEIGHTS * memory_share(settings, placement)
    return "vllm" if placement.own_gpus or (device_type == "cuda" and has_vllm() and fits) else "transformers"


@contextmanager
def open_sampler(
    policy: Policy,
    settings: EngineSettings,
    output_dir: Path,
    batch_size: int | None,
    *,
    placement: Placement = _SHARED,
    beside_training: bool = False,
) -> Iterator[UpdatableSampler]:
    """A sampler of the policy as it is now. `beside_training`: it will sample while the policy is being changed."""
    name = chosen_name(settings, policy, placement)
    if name == "transformers":
        faster = policy.device.type == "cuda" and settings.sampler == "auto"
        why = (
            "a second copy of the weights does not fit vllm_memory" if has_vllm() else "the vllm extra is not installed"
        )
        print("Sampling with Transformers" + (f"; {why}" if faster else ""), flush=True)
        if not beside_training:
            yield TransformersSampler(policy, batch_size)
            return
        apart = TwinSampler(policy, batch_size)
        try:
            yield apart
        finally:
            apart.close()
        return

    folder = output_dir.resolve() / f".sampler-{os.environ.get('RANK', 0)}"
    owner = "policy-" + hashlib.sha256(bytes(folder)).hexdigest()[:12]
    engine: Engine
    if settings.vllm_url:
        print(f"Sampling with the vLLM server at {settings.vllm_url}", flush=True)
        engine, advice = Server(settings.vllm_url, owner, policy.max_length, batch_size), HOW_TO_SERVE
    else:
        where = f"{len(placement.own_gpus)} GPUs of its own" if placement.own_gpus else policy.device
        print(f"Sampling with vLLM on {where}", flush=True)
        arguments = engine_arguments(policy, settings, placement, batch_size)
        engine = LocalEngine(arguments, engine_environment(os.environ, policy.device, placement))
        advice = "Set sampler=transformers."
    try:
        engine.start()
        sampler = VllmSampler(engine, policy, folder, owner)
        gap = check_agreement(sampler, policy, advice)
        print(f"vLLM's log-probabilities are within {gap:.2g} of ours, on average", flush=True)
        if policy.adapter:
            sampler.load(snapshot(policy))
        yield sampler
    finally:
        engine.close()
        shutil.rmtree(folder, ignore_errors=True)
