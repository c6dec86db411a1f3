"""Turns the service's settings into the arguments and environment of vLLM's own server, and runs that."""

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from workers.models.artifact import find_base
from workers.models.memory import CONTEXT_BYTES, MAX_PREFILL_TOKENS, Footprint, gpu_dtype_name
from workers.sampling.engine_memory import cache_bytes, least_bytes
from workers.sampling.service.guard import TokenGuard
from workers.sampling.service.keeper import FOLDER_VARIABLE, AdapterKeeper
from workers.sampling.service.settings import TOKEN_VARIABLE, ServiceSettings
from workers.sampling.settings import SHARED, WHOLE_GPU, has_vllm
from workers.sampling.vllm_engine import common_arguments, engine_environment
from workers.stage.addresses import is_loopback
from workers.stage.errors import StageError
from workers.stage.startup import collect_as_usual

# A user may have set these for a server of their own. Here they would add a second key, routes, or a dead service.
_NOT_INHERITED = ("VLLM_API_KEY", "VLLM_SERVER_DEV_MODE", "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH")


@dataclass(frozen=True)
class Card:
    memory: int
    has_bf16: bool


def serve(settings: ServiceSettings) -> None:
    if not os.environ.get(TOKEN_VARIABLE) and not is_loopback(settings.host):
        raise StageError(
            f"anyone who can reach {settings.host} could load adapters into the service. "
            f"Set a secret in {TOKEN_VARIABLE}, or --host 127.0.0.1."
        )
    if not has_vllm():
        raise StageError("vLLM is not installed. In the project's folder, run: pip install '.[vllm]'")
    folder, device = find_base(settings.model).folder, _choose_device(settings.device)
    settings.output_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="adapters-", dir=settings.output_dir.resolve()) as adapters:
        environment = server_environment(os.environ, device, Path(adapters))
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)  # vLLM reads some of it as it is imported.
        arguments = server_arguments(settings, folder, _card() if device.type == "cuda" else None, environment)
        print(f"Serving {folder} with vLLM on {device} in {arguments['dtype']}, at port {settings.port}", flush=True)
        _run_server(as_flags(arguments))


def _run_server(flags: list[str]) -> None:
    """What `vllm serve` does, but for the limit on its shutdown, which no flag sets."""
    import uvloop  # type: ignore[import-not-found, unused-ignore]
    from vllm.entrypoints.launchers.api_server.entry import run_server
    from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    args = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    configure_logging_from_args(args)
    validate_parsed_serve_args(args)
    collect_as_usual()
    # On SIGTERM vLLM ends its engine first, and would then wait for ever for the requests that were in it.
    uvloop.run(run_server(args, timeout_graceful_shutdown=1))


def server_environment(inherited: Mapping[str, str], device: torch.device, adapters: Path) -> dict[str, str]:
    kept = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED}
    ours = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", FOLDER_VARIABLE: str(adapters)}
    return engine_environment(kept, device, SHARED) | ours


def server_arguments(
    settings: ServiceSettings, folder: Path, card: Card | None, environment: Mapping[str, str]
) -> dict[str, Any]:
    """`folder` holds the model's files. With no `card`, it runs on the CPU."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    text = config.get("text_config") or config
    if card and settings.gpu_dtype == "bfloat16" and not card.has_bf16:
        raise StageError("gpu_dtype is bfloat16, which this GPU lacks. Leave it unset.")
    arguments = common_arguments(
        folder,
        dtype=gpu_dtype_name(str(config.get("model_type")), settings.gpu_dtype, card.has_bf16) if card else "float32",
        max_length=min(settings.max_length, text.get("max_position_embeddings") or settings.max_length),
        lora_rank=settings.lora_rank,
        layer_types=text.get("layer_types"),
        on_gpu=card is not None,
    )
    arguments |= {"host": settings.host, "port": settings.port, "max_loras": settings.max_loras}
    arguments |= {"distributed_executor_backend": "uni", "disable_uvicorn_access_log": True}
    arguments |= {"uvicorn_log_level": "warning"}
    if card:
        arguments["max_num_batched_tokens"] = MAX_PREFILL_TOKENS  # As `engine_memory` counts it.
        arguments |= _memory_arguments(settings, Footprint.from_config(config), card, environment)
    # The last is the outermost.
    middleware = [AdapterKeeper, TokenGuard] if environment.get(TOKEN_VARIABLE) else [AdapterKeeper]
    return arguments | (settings.args or {}) | {"middleware": [f"{m.__module__}.{m.__name__}" for m in middleware]}


def as_flags(arguments: Mapping[str, Any]) -> list[str]:
    words: list[str] = []
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif name == "middleware":  # Unlike other lists, it takes a flag for each.
            words += [f"--{flag}={item}" for item in value]
        elif isinstance(value, list):
            words += [f"--{flag}", *map(_word, value)]
        elif value is not None:
            words.append(f"--{flag}={_word(value)}")
    return words


def _word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _memory_arguments(
    settings: ServiceSettings, footprint: Footprint | None, card: Card, environment: Mapping[str, str]
) -> dict[str, Any]:
    share = float(environment.get("ORCHESTRATOR_GPU_SHARE") or 1)
    allowance = int(float(environment.get("ORCHESTRATOR_GPU_MEMORY") or share * card.memory))
    if allowance >= card.memory:
        return {"gpu_memory_utilization": WHOLE_GPU}
    # vLLM wants this much to be free at its start, when its CUDA context is there already.
    arguments: dict[str, Any] = {"gpu_memory_utilization": min(WHOLE_GPU, (allowance - CONTEXT_BYTES) / card.memory)}
    if footprint is None:
        print("Warning: vLLM must measure this model's memory, which other processes on the GPU upset", flush=True)
        return arguments
    if not (cache := cache_bytes(footprint, settings, allowance)):
        least = least_bytes(footprint, settings)
        raise StageError(
            f"the engine has {allowance / 1e9:.1f} GB of its GPU, and needs {least / 1e9:.1f} GB. "
            "Raise the service's resources.gpu_memory, or lower max_loras."
        )
    # Left to itself, vLLM would count what other processes take meanwhile as its own.
    return arguments | {"kv_cache_memory_bytes": cache}


def _choose_device(name: str) -> torch.device:
    """Unlike the stages' choice, it makes no CUDA context: only the engine's process should pay for one."""
    if name != "cpu" and torch.cuda.device_count():
        return torch.device("cuda", 0)
    if name == "cuda":
        raise StageError(f"device is cuda, but torch {torch.__version__} sees no GPU. Set device=cpu.")
    return torch.device("cpu")


def _card() -> Card:
    from vllm.platforms import current_platform  # It asks NVML, and not CUDA.

    return Card(current_platform.get_device_total_memory(), current_platform.has_device_capability(80))
