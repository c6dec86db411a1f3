"""Opens the sampler that a stage's settings ask for."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

import torch
from torch import distributed

from workers.models.memory import Footprint, lora_options_of
from workers.models.policy import Policy
from workers.sampling.agreement import check_agreement, failing_together
from workers.sampling.sampled_model import SampledModel
from workers.sampling.sampler import UpdatableSampler
from workers.sampling.settings import (
    SHARED,
    EngineSettings,
    Placement,
    memory_share,
    sampler_name,
    why_not_shared,
    why_not_vllm,
    why_refused,
)
from workers.sampling.transformers_sampler import ConcurrentSampler, TransformersSampler
from workers.sampling.vllm_engine import LocalEngine, engine_arguments, engine_environment
from workers.sampling.vllm_sampler import Engine, VllmSampler
from workers.sampling.vllm_server import NoAnswerError, Server, SharedServer, is_listening
from workers.stage.errors import StageError
from workers.training.memory_need import least_training_bytes
from workers.training.settings import TrainingSettings


class SamplerChoice:
    def __init__(self, policy: Policy, settings: EngineSettings, placement: Placement = SHARED) -> None:
        self._policy, self._settings, self._placement = policy, settings, placement
        self._model = model = _as_sampled(policy, settings)
        self._service = None if why_not_shared(settings, model) else settings.vllm_service
        self._name_alone = sampler_name(settings, policy.device.type, placement, model)
        if policy.sharding:  # Its ranks take each snapshot together, though their cards may differ.
            policy.sharding.catch_up()
            self._name_alone = _agreed(self._name_alone, policy.sharding.shards)
        self.name = "vllm" if self._service else self._name_alone
        """What a result records: transformers, vllm or vllm_server. Read it after `open`, whose engine may fail."""

    @contextmanager
    def open(
        self, output_dir: Path, batch_size: int | None, *, beside_training: bool = False
    ) -> Iterator[UpdatableSampler]:
        """A sampler of the policy as it is now. `beside_training`: it will sample while the policy is being changed."""
        policy, settings, placement = self._policy, self._settings, self._placement
        if refusal := why_refused(settings, self._model):
            raise StageError(refusal)
        if self._service and not is_listening(self._service):
            print(f"Going on without the shared vLLM engine: nothing listens at {self._service}", flush=True)
            self._service, self.name = None, self._name_alone
        elif settings.vllm_service and (reason := why_not_shared(settings, self._model)):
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
                    if policy.sharding and not isinstance(error, StageError):
                        raise  # Only of those do all the ranks hear.
                    self.name = "transformers"
                    print(f"Warning: going on without vLLM, because sampler is auto. {error}", flush=True)
            if sampler is None:
                could_be_faster = policy.device.type == "cuda" and settings.sampler == "auto"
                why = could_be_faster and why_not_vllm(settings, placement, self._model)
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
            with failing_together(policy):
                environment = engine_environment(os.environ, policy.device, placement)
            engine = LocalEngine(engine_arguments(policy, settings, placement, batch_size), environment)
            advice = "Set sampler=transformers."
        shares_the_gpu = not (self._service or settings.vllm_url or placement.own_gpus)
        try:
            with policy.ceding_gpu_share(memory_share(settings, placement)) if shares_the_gpu else nullcontext():
                sampler = VllmSampler(engine, policy, folder, owner)
                with failing_together(policy):
                    sampler.start()
                gap = check_agreement(sampler, policy, advice)
                print(f"vLLM's log-probabilities are within {gap:.2g} of ours, on average", flush=True)
                yield sampler
        finally:
            engine.close()
            if not engine.needs_files:
                shutil.rmtree(folder, ignore_errors=True)


def _as_sampled(policy: Policy, settings: EngineSettings) -> SampledModel:
    adapter = policy.adapter.peft_config["default"].to_dict() if policy.adapter else {}
    if policy.device.type != "cuda":
        return SampledModel(policy.tuning, adapter)
    card = torch.cuda.get_device_properties(policy.device).total_memory
    # An engine holds them whole and in this dtype, however the trainer does.
    weights = policy.model.num_parameters() * policy.dtype.itemsize
    dtype, shards = str(policy.dtype).removeprefix("torch."), policy.sharding.shards if policy.sharding else 1
    footprint = Footprint.from_config(
        policy.model.config.to_dict(), adapter.get("r", 0), dtype, policy.tuning, shards, lora_options_of(adapter)
    )
    training = least_training_bytes(footprint, settings) if footprint and isinstance(settings, TrainingSettings) else 0
    return SampledModel(policy.tuning, adapter, weights / card, training / card)


def _agreed(name: str, ranks: int) -> str:
    names: list[str | None] = [None] * ranks
    distributed.all_gather_object(names, name)
    return "transformers" if "transformers" in names else name
