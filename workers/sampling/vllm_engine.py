"""A vLLM engine that belongs to the stage: on the trainer's GPU, or on GPUs of its own."""

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import torch

from workers.models.policy import Policy
from workers.sampling.sampler import Generation
from workers.sampling.settings import EngineSettings, Placement, memory_share
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# An engine that saw these would try to join the trainers' process group.
_TORCHRUN = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


class LocalEngine:
    def __init__(self, arguments: dict[str, Any], environment: dict[str, str]) -> None:
        self._arguments = arguments
        self._connection, theirs = Pipe()
        watched, self._shutdown_pipe = os.pipe()
        ends = (theirs.fileno(), watched)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "workers.sampling.vllm_host", *map(str, ends)],
            stdin=subprocess.DEVNULL,
            pass_fds=ends,
            env=environment,
        )
        theirs.close()
        os.close(watched)

    def start(self) -> None:
        self._call("start", self._arguments)

    def load(self, name: str, folder: Path) -> None:
        if len(held := self._call("load", name, str(folder))) != 1:
            raise StageError(f"vLLM holds {len(held)} adapters where it should hold one. Set sampler=transformers.")

    def sample(self, prompts: list[list[int]], parameters: list[JsonObject]) -> list[Generation]:
        return list(self._call("sample", prompts, parameters))

    def close(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._shutdown_pipe, b".")
        os.close(self._shutdown_pipe)
        try:
            self._process.wait(20)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            failure, value = self._connection.recv()
        except (EOFError, OSError):
            failure, value = "its process ended", None
        if failure:
            raise StageError(
                f"vLLM failed to {method}: {failure}\nIts log is above. If memory ran out, change vllm_memory or "
                "lower max_length. To do without vLLM, set sampler=transformers."
            )
        return value


def engine_arguments(
    policy: Policy, settings: EngineSettings, placement: Placement, batch_size: int | None
) -> dict[str, Any]:
    on_gpu = policy.device.type == "cuda"
    # vLLM's LoRA kernels have no fp32 on a GPU.
    dtype = torch.float16 if on_gpu and policy.dtype == torch.float32 else policy.dtype
    arguments: dict[str, Any] = {
        "model": str(policy.source.folder),
        "dtype": str(dtype).removeprefix("torch."),
        "max_model_len": policy.max_length,
        "tensor_parallel_size": len(placement.own_gpus) or 1,
        "language_model_only": True,
        "generation_config": "vllm",  # The model's own has no say.
        "logprobs_mode": "processed_logprobs",  # With the temperature, as the trainer's are.
        "enforce_eager": not on_gpu,
    }
    if on_gpu:
        arguments["gpu_memory_utilization"] = memory_share(settings, placement)
    else:
        arguments["kv_cache_memory_bytes"] = 2**30
    if batch_size or on_gpu:
        # A hybrid model needs a cache block for each, or vLLM does not start. Other models' replies wait for room.
        is_hybrid = "linear_attention" in (getattr(policy.model.config, "layer_types", None) or ())
        arguments["max_num_seqs"] = batch_size or (128 if is_hybrid else 256)
    if policy.adapter:
        config = policy.adapter.peft_config["default"]
        rank = max([config.r, *config.rank_pattern.values()])
        if rank > _LORA_RANKS[-1]:
            raise StageError(
                f"vLLM takes a LoRA rank of up to {_LORA_RANKS[-1]}, not {rank}. Set sampler=transformers."
            )
        arguments |= {"enable_lora": True, "max_lora_rank": min(size for size in _LORA_RANKS if size >= rank)}
    return arguments | (settings.vllm_args or {})


def engine_environment(inherited: Mapping[str, str], device: torch.device, placement: Placement) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "VLLM_LOGGING_LEVEL": "WARNING",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    fixed = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "CUDA_VISIBLE_DEVICES": "",
    }
    if device.type == "cuda":
        places = placement.own_gpus or (device.index or 0,)
        given = inherited.get("CUDA_VISIBLE_DEVICES")
        names = given.split(",") if given else [str(index) for index in range(max(places) + 1)]
        if max(places) >= len(names):
            raise StageError(f"vLLM is to use GPU {max(places)}, but CUDA_VISIBLE_DEVICES={given}. Lower rl.vllm_gpus.")
        fixed["CUDA_VISIBLE_DEVICES"] = ",".join(names[place] for place in places)
    return defaults | {name: value for name, value in inherited.items() if not name.startswith(_TORCHRUN)} | fixed
