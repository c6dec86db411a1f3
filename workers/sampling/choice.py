"""Opens the sampler that a stage's settings ask for."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

import torch

from workers.models.adapters import snapshot
from workers.models.policy import Policy
from workers.sampling.sampler import UpdatableSampler
from workers.sampling.settings import (
    SHARED,
    EngineSettings,
    Placement,
    memory_share,
    sampler_name,
    why_not_shared,
    why_not_vllm,
)
from workers.sampling.transformers_sampler import ConcurrentSampler, TransformersSampler
from workers.sampling.vllm_engine import LocalEngine, engine_arguments, engine_environment
from workers.sampling.vllm_sampler import Engine, VllmSampler, check_agreement
from workers.sampling.vllm_server import NoAnswerError, Server, SharedServer, is_listening
from workers.stage.errors import StageError


class SamplerChoice:
    def __init__(self, policy: Policy, settings: EngineSettings, placement: Placement = SHARED) -> None:
        self._policy, self._settings, self._placement = policy, settings, placement
        self._service = settings.vllm_service if settings.vllm_service and not why_not_shared(settings) else None
        self._name_alone = sampler_name(settings, policy.device.type, placement, _weights_share(policy))
        self.name = "vllm" if self._service else self._name_alone
        """What a result records: transformers, vllm or vllm_server. Read it after `open`, whose engine may fail."""

    @contextmanager
    def open(
        self, output_dir: Path, batch_size: int | None, *, beside_training: bool = False
    ) -> Iterator[UpdatableSampler]:
        """A sampler of the policy as it is now. `beside_training`: it will sample while the policy is being changed."""
        policy, settings, placement = self._policy, self._settings, self._placement
        if self._service and not is_listening(self._service):
            print(f"Going on without the shared vLLM engine: nothing listens at {self._service}", flush=True)
            self._service, self.name = None, self._name_alone
        elif settings.vllm_service and (reason := why_not_shared(settings)):
            print(f"Not using the shared vLLM engine: {reason}", flush=True)
        with ExitStack() as stack:
            sampler: UpdatableSampler | None = None
            if self.name != "transformers":
                try:
                    sampler = stack.enter_context(self._open_vllm(output_dir, batch_size))
                except NoAnswerError:
                    raise  # The engine died, so another attempt can have what this one was planned with.
                except (StageError, torch.OutOfMemoryError) as error:
                    # A server, or GPUs set aside for vLLM, ask for it as explicitly as sampler=vllm does.
                    if settings.sampler != "auto" or settings.vllm_url or placement.own_gpus:
                        raise
                    self.name = "transformers"
                    print(f"Warning: going on without vLLM, because sampler is auto. {error}", flush=True)
            if sampler is None:
                could_be_faster = policy.device.type == "cuda" and settings.sampler == "auto"
                why = could_be_faster and why_not_vllm(settings, placement, _weights_share(policy))
                print("Sampling with Transformers" + (f"; {why}" if why else ""), flush=True)
                if beside_training:
                    sampler = stack.enter_context(closing(ConcurrentSampler(policy, batch_size)))
                else:
                    sampler = TransformersSampler(policy, batch_size)
            yield sampler

    @contextmanager
    def _open_vllm(self, output_dir: Path, batch_size: int | None) -> Iterator[VllmSampler]:
        policy, settings, placement = self._policy, self._settings, self._placement
        folder = output_dir.resolve() / f".sampler-{os.environ.get('RANK', 0)}"
        owner = "policy-" + hashlib.sha256(bytes(folder)).hexdigest()[:12]
        engine: Engine
        if self._service:
            print(f"Sampling with the shared vLLM engine at {self._service}", flush=True)
            engine, advice = SharedServer(self._service, owner, policy.max_length, batch_size), SharedServer.advice
        elif settings.vllm_url:
            print(f"Sampling with the vLLM server at {settings.vllm_url}", flush=True)
            engine, advice = Server(settings.vllm_url, owner, policy.max_length, batch_size), Server.advice
        else:
            where = f"{len(placement.own_gpus)} GPUs of its own" if placement.own_gpus else policy.device
            print(f"Sampling with vLLM on {where}", flush=True)
            arguments = engine_arguments(policy, settings, placement, batch_size)
            engine = LocalEngine(arguments, engine_environment(os.environ, policy.device, placement))
            advice = "Set sampler=transformers."
        shares_the_gpu = not (self._service or settings.vllm_url or placement.own_gpus)
        try:
            with policy.ceding_gpu_share(memory_share(settings, placement)) if shares_the_gpu else nullcontext():
                engine.start()
                sampler = VllmSampler(engine, policy, folder, owner)
                gap = check_agreement(sampler, policy, advice)
                print(f"vLLM's log-probabilities are within {gap:.2g} of ours, on average", flush=True)
                if policy.adapter:
                    sampler.load(snapshot(policy))
                yield sampler
        finally:
            engine.close()
            if not engine.needs_files:
                shutil.rmtree(folder, ignore_errors=True)


def _weights_share(policy: Policy) -> float:
    if policy.device.type != "cuda":
        return 0.0
    weights = sum(tensor.nbytes for tensor in policy.model.parameters())
    return float(weights / torch.cuda.get_device_properties(policy.device).total_memory)
