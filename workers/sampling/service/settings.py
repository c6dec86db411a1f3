"""The settings of `serve`. `plan` reads them too, so this imports no torch."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, field_validator

from workers.sampling.settings import LORA_RANKS, RESERVED_ARGS
from workers.stage.settings import UNKEYED, Options

TOKEN_VARIABLE = "ORCHESTRATOR_SERVICE_TOKEN"

_REFUSED_ARGS = {
    "the service sets it itself": {
        *RESERVED_ARGS,
        *("host", "port", "dtype", "max_lora_rank", "max_loras", "override_generation_config", "served_model_name"),
    },
    "the service's memory follows from its resources": {
        *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "pipeline_parallel_size"),
    },
    "every request must pass the service's guard, in one process": {
        *("middleware", "config", "api_key", "uds", "root_path", "grpc", "grpc_port", "headless", "api_server_count"),
        *("ssl_keyfile", "ssl_certfile", "lora_modules", "data_parallel_size", "distributed_executor_backend"),
        *("kv_events_config", "kv_transfer_config"),
    },
}


class ServiceSettings(Options):
    model: Path
    """The folder of the fetch stage, or of a Transformers model."""
    output_dir: Path
    """A scratch folder for the adapters in use. On the stages' filesystem, they are linked and not copied."""
    host: Annotated[str, UNKEYED] = "127.0.0.1"
    """The address to listen on. Any but loopback needs a token in ORCHESTRATOR_SERVICE_TOKEN."""
    port: Annotated[int, Field(ge=0, le=65535), UNKEYED]
    """The port to listen on."""
    device: Annotated[Literal["auto", "cuda", "cpu"], UNKEYED] = "auto"
    """Where the engine runs."""
    gpu_dtype: Literal["bfloat16", "float16", "float32"] | None = None
    """What the stages compute in on a GPU. For float32 the engine takes float16, as its LoRA kernels need."""
    max_length: PositiveInt = 2048
    """The most tokens in a prompt and its reply: the largest max_length of the stages."""
    lora_rank: Annotated[int, Field(gt=0, le=LORA_RANKS[-1])] = 16
    """The largest rank of the stages' adapters. It is rounded up to a size that vLLM has."""
    max_loras: PositiveInt = 8
    """How many adapters are sampled from at once. Further ones wait their turn."""
    args: dict[str, Any] | None = None
    """Further arguments of vLLM's server, such as {"enforce_eager": true}."""
    use: Annotated[Literal["auto", "always"], UNKEYED] = "auto"
    """When a sweep starts the service. auto is on a GPU, where it pays."""

    @field_validator("args")
    @classmethod
    def _are_not_ours(cls, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
        named = {name.replace("-", "_"): value for name, value in (arguments or {}).items()}
        for name, value in named.items():
            if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
                raise ValueError(f"{name!r} is not the name of an argument. Write it like enforce_eager")
            if isinstance(value, list) and any(str(item).startswith("--") for item in value):
                raise ValueError(f"{name} holds a flag. Give each argument a key of its own")
            for reason, refused in _REFUSED_ARGS.items():
                # vLLM takes a flag's first letters for the flag.
                if any(whole.startswith(name.removeprefix("no_")) for whole in refused):
                    raise ValueError(f"{name} cannot be given, because {reason}. Leave it out")
        return named or arguments
