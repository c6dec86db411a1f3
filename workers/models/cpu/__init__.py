"""All that only speeds up a CPU, or saves its memory. Other modules use this file alone.

The layers replace classes of PEFT and Transformers, and call a private operator of torch. So on a version that they
were not tested with they step aside, and the libraries' own layers give the same results, to rounding.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from workers.models.cpu import bf16_storage, layers, prefix_trees
from workers.models.cpu.matmul import on_x86

# The oldest and the newest minor release that `.ci/torch-range` has passed with.
KNOWN_VERSIONS = {torch: ((2, 11), (2, 14)), transformers: ((5, 16), (5, 27)), peft: ((0, 21), (0, 22))}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

AttentionBlock = prefix_trees.AttentionBlock
attend_in_blocks = prefix_trees.attend_in_blocks
SATURATING_TOKENS, tree_limits = prefix_trees.SATURATING_TOKENS, prefix_trees.tree_limits
padding_costs_a_pass, head_logprobs = prefix_trees.padding_costs_a_pass, layers.head_logprobs


def storage_dtype(folder: Path) -> torch.dtype:
    """What to load a Llama-like model in. After `optimize` it computes in fp32 either way."""
    return torch.bfloat16 if _has_fast_layers() and bf16_storage.is_worthwhile(folder) else torch.float32


def optimize(model: Any, *, llama_like: bool) -> None:
    """Give a frozen model on a CPU the fast layers that suit it."""
    if unknown := _unknown_versions():
        print(f"The fast CPU layers are off, since they were not tested with {' or '.join(unknown)}", flush=True)
    if not _has_fast_layers():
        return
    if llama_like:
        if model.dtype == torch.bfloat16:
            bf16_storage.compute_in_fp32(model)
        layers.recompute_mlp_gates(model)
    layers.fuse_layers(model)


@contextmanager
def adding_adapter(model: Any, saved: Path | None, *, reads_base: bool = False) -> Iterator[None]:
    """Wrap PEFT's change to an optimized model. `saved` is the adapter's folder, or None for a new LoRA."""
    is_fast = _has_fast_layers()
    if is_fast and (reads_base or (saved and not bf16_storage.supports_adapter(saved))):
        model.float()
    with bf16_storage.fp32_placeholders(model) if is_fast and not saved else nullcontext():
        yield
    if is_fast:
        layers.fuse_layers(model)


def keep_freed_memory() -> None:
    """glibc hands each layer's temporaries back to the kernel, and sampling spends a sixth of its time on new pages."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def is_fused(head: torch.nn.Module) -> bool:
    """Whether `head_logprobs` takes this head."""
    return isinstance(head, layers.FusedLinear)


def attention_blocks(visible_bqk: torch.Tensor) -> list[AttentionBlock] | None:
    """For `attend_in_blocks`. None on a GPU, where a kernel for each block would cost more than it saves."""
    return prefix_trees.blocks_of(visible_bqk) if visible_bqk.is_cpu and not _unknown_versions() else None


def _has_fast_layers() -> bool:
    return not _unknown_versions() and on_x86()


def _unknown_versions() -> list[str]:
    return [
        f"{library.__name__} {library.__version__}"
        for library, (oldest, newest) in KNOWN_VERSIONS.items()
        if not oldest <= tuple(map(int, library.__version__.split(".")[:2])) <= newest
    ]
