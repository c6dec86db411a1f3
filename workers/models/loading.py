"""Loads a base model with Transformers, and gives it the fast paths that its architecture and device have."""

import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM

from workers.models import attention, cpu, gpu_layers, quantization
from workers.models.artifact import LocalBase
from workers.models.devices import compute_dtype
from workers.models.tuning import Tuning
from workers.stage.errors import StageError

# Fast paths are for architectures that the tests compare with a naive forward pass. All others take the plain path.
LLAMA_LIKE = {"llama", "qwen2", "qwen3"}
# Newer Transformers name their recurrent state as they name a key-value cache.
_RECURRENT = {"falcon_mamba", "mamba", "mamba2", "xlstm"}


def read_config(source: LocalBase) -> Any:
    """The config of the language model, even where that is part of a multimodal one."""
    with _explaining_failure(source):
        return AutoConfig.from_pretrained(source.folder, trust_remote_code=False).get_text_config()


def load_model(
    source: LocalBase, device: torch.device, gpu_dtype: str | None, tuning: Tuning = "lora", *, on_host: bool = False
) -> tuple[Any, torch.dtype]:
    """The model with its fast layers, and the dtype that it computes in. It is frozen unless `tuning` is full.

    `on_host`: it is meant for `device`, but waits in the host's memory to be sharded.
    """
    config = read_config(source)
    dtype = compute_dtype(device, config.model_type, gpu_dtype)
    held = ", with 4-bit weights" if tuning == "qlora" else ""
    print(f"Loading {source.id} on {device} in {str(dtype).removeprefix('torch.')}{held}", flush=True)
    choose_linear_attention_kernels(config, device)
    llama_like, cpu_layers = config.model_type in LLAMA_LIKE, has_cpu_layers(device, tuning, on_host)
    with _explaining_failure(source):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source.folder,
            dtype=cpu.storage_dtype(source.folder) if cpu_layers and llama_like else dtype,
            device_map="cpu" if on_host else device,
            output_loading_info=True,
            trust_remote_code=False,
            **loading_options(config),
            **quantization.loading_options(dtype) if tuning == "qlora" else {},
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise StageError(f"{source.id} lacks {len(missing)} weights, such as {missing[0]}, which would be random.")
    if cache_argument(model) is None or config.model_type in _RECURRENT:
        raise StageError(f"{source.id} is a {config.model_type} model, which has no key-value cache to sample with.")
    if tuning == "full" and getattr(model, "is_quantized", False):
        raise StageError(f"{source.id} is stored quantized, so its weights cannot be trained. Set model.tuning=lora.")
    model.eval().requires_grad_(tuning == "full")
    if tuning == "qlora":
        quantization.keep_trainable_layout(model)
    if llama_like or config.model_type == "gemma3_text":
        model.set_attn_implementation(attention.NAME)
    if cpu_layers:
        cpu.optimize(model, llama_like=llama_like)
    elif llama_like and device.type == "cuda":
        gpu_layers.fuse_norms(model)
    return model, dtype


def has_cpu_layers(device: torch.device, tuning: Tuning, on_host: bool) -> bool:
    """Whether the x86 kernels are used. They take only frozen weights that are not quantized or sharded."""
    return device.type == "cpu" and tuning == "lora" and not on_host


@contextmanager
def _explaining_failure(source: LocalBase) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise StageError(f"the weights in {source.folder} are damaged: {error}. Copy or download them again.") from None
    except ValueError as error:
        cause = str(error).splitlines()[0]
        raise StageError(f"Transformers cannot load {source.id} as a causal language model: {cause}") from None


def loading_options(config: Any) -> dict[str, Any]:
    """For every `from_pretrained`."""
    # Newer Transformers would download kernels from the Hub and run them, which no key or pin covers.
    options: dict[str, Any] = {"use_kernels": False}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA has no cap on attention scores.
    return options


def cache_argument(model: Any) -> str | None:
    """The name of the key-value cache in the model's arguments and output. Transformers 5.27 renamed it."""
    accepted = inspect.signature(model.forward).parameters
    return next((name for name in ("past_key_values", "cache") if name in accepted and "use_cache" in accepted), None)


def choose_linear_attention_kernels(config: Any, device: torch.device) -> None:
    """Call it before the model's code is imported, which is when Transformers looks for the kernels."""
    if "linear_attention" not in (getattr(config, "layer_types", None) or ()):
        return
    if device.type != "cuda":
        # Older Transformers call them on a CPU too, where they fail, and have no switch. None fails the import.
        for package in ("fla", "causal_conv1d"):
            sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    elif importlib.util.find_spec("fla") is None:
        print(
            "Warning: this model's linear attention runs without its fast kernels. "
            "In the project's folder, run: pip install --constraint constraints.txt '.[linear-attention]'",
            flush=True,
        )
