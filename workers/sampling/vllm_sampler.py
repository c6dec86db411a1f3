"""Sampling with vLLM. An adapter is never merged, which in bf16 would erase an update."""

import copy
import math
import shutil
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

from safetensors.torch import save_file

from workers.models.adapters import named_as_in_checkpoint
from workers.models.policy import Policy
from workers.models.snapshots import TrainedWeights
from workers.sampling.sampler import Completion, Generation, Request
from workers.sampling.vllm_engine import LocalEngine
from workers.sampling.whole_weights import WholeWeights
from workers.stage.errors import StageError
from workers.stage.files import JsonObject


class Engine(Protocol):
    @property
    def needs_files(self) -> bool:
        """Whether an adapter's files must outlast `close`."""

    def start(self) -> None: ...

    def load(self, name: str, folder: Path) -> None:
        """Sample with this adapter from now on, and let go of the last."""

    def sample(self, prompts: list[list[int]], parameters: list[JsonObject]) -> list[Generation]:
        """`parameters` are the arguments of vLLM's `SamplingParams`, for each prompt."""

    def submit(self, prompt: list[int], parameters: JsonObject) -> Future[Generation]:
        """Adds one request to those under way."""

    def close(self) -> None: ...


class VllmSampler:
    has_own_weights = True

    def __init__(self, engine: Engine, policy: Policy, folder: Path, owner: str) -> None:
        """Adapters reach the engine through `folder`, under names that start with `owner`."""
        self._engine, self._policy, self._folder, self._owner = engine, policy, folder, owner
        self._whole = WholeWeights(policy) if policy.tuning != "lora" else None

    def start(self) -> None:
        """An adapter or full weights are then still to be loaded."""
        self._engine.start()
        if self._whole and self._policy.tuning == "qlora":
            self._own_engine.replace_weights(self._whole.dequantized())

    def load(self, weights: TrainedWeights) -> None:
        # Other stages may share the engine's batches and cache.
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            whose = "adapter" if self._policy.adapter else "model"
            raise StageError(f"the {whose} has non-finite weights. If it was being trained, lower the learning rate.")
        if self._whole and self._policy.tuning == "full":
            self._own_engine.replace_weights(self._whole.of_snapshot(weights))
        else:
            self._load_adapter(weights)

    @property
    def _own_engine(self) -> LocalEngine:
        assert isinstance(self._engine, LocalEngine), "it would change the model for a server's other users"
        return self._engine

    def _load_adapter(self, weights: TrainedWeights) -> None:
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
        parameters = [self._parameters(request, temperature) for request in requests]
        return list(map(self._completion, self._engine.sample([request.prompt for request in requests], parameters)))

    def submit(self, request: Request, temperature: float) -> Future[Completion]:
        completion: Future[Completion] = Future()

        def settle(generation: Future[Generation]) -> None:
            try:
                completion.set_result(self._completion(generation.result()))
            except Exception as error:
                completion.set_exception(error)

        self._engine.submit(request.prompt, self._parameters(request, temperature)).add_done_callback(settle)
        return completion

    def _parameters(self, request: Request, temperature: float) -> JsonObject:
        stop_ids = sorted(self._policy.renderer.stop_ids)
        common = {"temperature": temperature, "logprobs": 0, "stop_token_ids": stop_ids, "ignore_eos": True}
        # A server would fill these in from the model's generation config.
        common |= {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
        common |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
        return common | {"max_tokens": request.max_tokens, "seed": request.seed}

    def _completion(self, generation: Generation) -> Completion:
        tokens, logprobs = generation
        if not all(value is not None and math.isfinite(value) for value in logprobs):
            raise StageError("the model gave non-finite logits. If it was being trained, lower the learning rate.")
        return Completion(tokens, logprobs, "stop" if tokens[-1] in self._policy.renderer.stop_ids else "length")
