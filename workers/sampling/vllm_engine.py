"""A vLLM engine that belongs to the stage: on the trainer's GPU, or on GPUs of its own."""

import itertools
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from workers.sampling.sampler import Generation
from workers.sampling.settings import LORA_RANKS, MAX_REPLIES, EngineSettings, Placement, engine_rank, memory_share
from workers.sampling.vllm_worker import WeightReceiver
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

if TYPE_CHECKING:  # The service starts sooner without PEFT.
    from workers.models.policy import Policy

# An engine that saw these would try to join the trainers' process group.
_TORCHRUN = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "NODE_RANK", "PET_")
_ENDED = "its process ended"
_ADVICE = (
    "Its log is above. If memory ran out, change vllm_memory or lower max_length. "
    "To do without vLLM, set sampler=transformers."
)


class LocalEngine:
    needs_files = False  # It is gone once it is closed.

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
        self._numbers, self._sending, self._has_ended = itertools.count(), threading.Lock(), False
        self._awaited: dict[int, tuple[str, Future[Any]]] = {}
        threading.Thread(target=self._receive, daemon=True).start()

    def start(self) -> None:
        self._call("start", self._arguments)

    def load(self, name: str, folder: Path) -> None:
        if len(held := self._call("load", name, str(folder))) != 1:
            raise StageError(f"vLLM holds {len(held)} adapters where it should hold one. Set sampler=transformers.")

    def replace_weights(self, weights: dict[str, torch.Tensor]) -> None:
        """All of the model's: vLLM would leave a fused layer that got only some of its parts undefined."""
        with _saved_in_memory(weights) as path:
            missed = self._call("replace_weights", path)
        if missed:
            raise StageError(
                f"vLLM found nothing for {len(missed)} of its weights, such as {missed[0]}. Set sampler=transformers."
            )

    def sample(self, prompts: list[list[int]], parameters: list[JsonObject]) -> list[Generation]:
        return [reply.result() for reply in self._send("sample", list(zip(prompts, parameters, strict=True)))]

    def submit(self, prompt: list[int], parameters: JsonObject) -> Future[Generation]:
        return self._send("sample", [(prompt, parameters)])[0]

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
        return self._send(method, [arguments])[0].result()

    def _send(self, method: str, calls: Sequence[tuple[Any, ...]]) -> list[Future[Any]]:
        numbered = {next(self._numbers): arguments for arguments in calls}
        futures: list[Future[Any]] = [Future() for _ in calls]
        self._awaited.update((number, (method, future)) for number, future in zip(numbered, futures, strict=True))
        with self._sending, suppress(OSError):
            self._connection.send((method, numbered))
        if self._has_ended:
            self._settle(_ENDED, dict.fromkeys(numbered))
        return futures

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._settle(*self._connection.recv())
        self._has_ended = True
        self._settle(_ENDED, dict.fromkeys(list(self._awaited)))

    def _settle(self, failure: str | None, values: Mapping[int, Any]) -> None:
        for number, value in values.items():
            if not (awaited := self._awaited.pop(number, None)):
                continue
            method, future = awaited
            if failure:
                cause = f"vLLM failed to {method.replace('_', ' ')}: {failure}"
                future.set_exception(StageError(f"{cause}\n{_ADVICE}"))
            else:
                future.set_result(value)


@contextmanager
def _saved_in_memory(weights: dict[str, torch.Tensor]) -> Iterator[str]:
    """A path for all the engine's workers. On Linux it is on no disk, and is gone once this process is."""
    is_linux = sys.platform == "linux"
    with os.fdopen(os.memfd_create("weights"), "wb") if is_linux else tempfile.NamedTemporaryFile() as file:
        torch.save(weights, file)
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}" if is_linux else str(file.name)


def engine_arguments(
    policy: "Policy", settings: EngineSettings, placement: Placement, batch_size: int | None
) -> dict[str, Any]:
    on_gpu, rank = policy.device.type == "cuda", 0
    if policy.adapter:
        config = policy.adapter.peft_config["default"]
        rank = max([config.r, *config.rank_pattern.values()])
    arguments = common_arguments(
        policy.source.folder,
        dtype=str(policy.dtype).removeprefix("torch."),
        max_length=policy.max_length,
        lora_rank=rank,
        layer_types=getattr(policy.model.config, "layer_types", None),
        on_gpu=on_gpu,
    )
    arguments["tensor_parallel_size"] = len(placement.own_gpus) or 1
    if policy.tuning != "lora":
        # It starts from random weights, so that it cannot sample the base model in the policy's place.
        arguments["load_format"] = "dummy"
        arguments["worker_extension_cls"] = f"{WeightReceiver.__module__}.{WeightReceiver.__name__}"
    if on_gpu:
        arguments["gpu_memory_utilization"] = memory_share(settings, placement)
    if batch_size:
        arguments["max_num_seqs"] = batch_size
    return arguments | (settings.vllm_args or {})


def common_arguments(
    folder: Path, *, dtype: str, max_length: int, lora_rank: int, layer_types: Sequence[str] | None, on_gpu: bool
) -> dict[str, Any]:
    """What a stage's engine and the shared one are both given. `dtype` is the trainer's, and a rank of 0 is no LoRA."""
    arguments: dict[str, Any] = {
        "model": str(folder),
        "dtype": "float16" if on_gpu and dtype == "float32" else dtype,  # vLLM's LoRA kernels have no fp32 on a GPU.
        "max_model_len": max_length,
        "language_model_only": True,
        "generation_config": "vllm",  # The model's own has no say.
        "logprobs_mode": "processed_logprobs",  # With the temperature, as the trainer's are.
        "enforce_eager": not on_gpu,
    }
    if on_gpu:
        # A hybrid model needs a cache block for each, or vLLM does not start. Other models' replies wait for room.
        arguments["max_num_seqs"] = 128 if "linear_attention" in (layer_types or ()) else MAX_REPLIES
    else:
        arguments["kv_cache_memory_bytes"] = 2**30
        # On a CPU the engine dies when it splits the prompt of a request that has a seed.
        arguments["enable_chunked_prefill"] = False
    if lora_rank > LORA_RANKS[-1]:
        raise StageError(
            f"vLLM takes a LoRA rank of up to {LORA_RANKS[-1]}, not {lora_rank}. Set sampler=transformers."
        )
    if lora_rank:
        arguments |= {"enable_lora": True, "max_lora_rank": engine_rank(lora_rank)}
    return arguments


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
