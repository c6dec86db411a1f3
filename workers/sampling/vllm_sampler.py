"""Sampling with vLLM. Each version of the policy is an unmerged LoRA adapter: a merge in bf16 would erase an update."""

import copy
import math
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from safetensors.torch import save_file

from workers.models.adapter_names import named_as_in_checkpoint
from workers.models.policy import Policy
from workers.models.twin import Weights
from workers.sampling.sampler import Completion, Request
from workers.stage.errors import StageError


class Engine(Protocol):
    def start(self) -> None: ...

    def load(self, name: str, folder: Path) -> None:
        """Sample with this adapter from now on, and let go of the last."""

    def sample(self, prompts: list[list[int]], parameters: list[dict[str, Any]]) -> list[tuple[list[int], list[float]]]:
        """The tokens of each reply, and their log-probabilities."""

    def close(self) -> None: ...


class VllmSampler:
    def __init__(self, engine: Engine, policy: Policy, folder: Path, owner: str) -> None:
        """Adapters reach the engine through `folder`, under names that start with `owner`."""
        self._engine, self._policy, self._folder, self._owner = engine, policy, folder, owner

    def load(self, weights: Weights) -> None:
        # vLLM keys its weights and its prefix cache on an adapter's name and path, so neither is ever used again.
        name = f"{self._owner}-{uuid.uuid4().hex[:12]}"
        config = copy.copy(self._policy.adapter.peft_config["default"])
        config.save_pretrained(str(self._folder / name))
        served = named_as_in_checkpoint(weights, self._policy.model, self._policy.source.folder)
        tensors = {key: tensor.contiguous() for key, tensor in served.items()}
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
