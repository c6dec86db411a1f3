"""The device that a stage computes on: choosing it and its dtype, copying to it, and its memory."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from workers.models.memory import CONTEXT_BYTES, USABLE_SHARE, available_bytes, gpu_dtype_name
from workers.stage.errors import StageError


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise StageError(
            f"device is cuda, but torch {torch.__version__} cannot use GPU {index} (CUDA_VISIBLE_DEVICES={visible}). "
            "It takes a CUDA build of torch that suits the driver in nvidia-smi: CUDA 13 needs driver 580 or later. "
            "On this machine, `python -m orchestrator plan` with the sweep prints what mends it. Or set device=cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def compute_dtype(device: torch.device, model_type: str, asked: str | None) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if asked == "bfloat16" and not has_bf16:
        raise StageError(f"gpu_dtype is bfloat16, which {torch.cuda.get_device_name(device)} lacks. Leave it unset.")
    dtype: torch.dtype = getattr(torch, gpu_dtype_name(model_type, asked, has_bf16))
    return dtype


def advice_on_overflow(dtype: torch.dtype) -> str:
    """A sentence to append to an error about non-finite numbers."""
    return " If the model overflows fp16, set gpu_dtype=float32." if dtype == torch.float16 else ""


def to_device(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Unlike `torch.tensor(values, device=...)`, it does not wait for the work that a GPU has queued."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def granted_share(asked: float) -> float:
    """How much of its GPU this command has. After it has run out of memory, that is more than it asked for."""
    return float(os.environ.get("ORCHESTRATOR_GPU_SHARE") or asked)


def free_memory(device: torch.device, share: float) -> int:
    """The bytes that a pass may take now, of a GPU of which `share` is this process's."""
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    cached = torch.cuda.memory_reserved(device) - allocated
    return min(int((free + cached) * USABLE_SHARE), available_bytes(total * share, allocated))


def limit_memory(device: torch.device, share: float) -> None:
    """torch keeps the blocks that it frees, and as passes vary in size those would fill a card that others use too."""
    if device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[1]
        fraction = max(0.0, share - CONTEXT_BYTES / total) if share < 1 else 1.0
        torch.cuda.set_per_process_memory_fraction(fraction, device)
