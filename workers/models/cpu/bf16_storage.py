"""On a CPU, weights that were saved in bf16 can stay so. Each is then upcast to fp32 for the moment of its use.

Upcasting is exact, so the model computes what its fp32 copy would, in half the memory.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from safetensors import safe_open

from workers.models.cpu.matmul import ON_INTEL
from workers.models.weights import files_in
from workers.stage.errors import StageError

# Upcasting adds about a quarter to a step on Intel's processors, where it has to save this much. On AMD's it is free.
_MIN_BYTES_SAVED = 500e6 if ON_INTEL else 0
_PLAIN_LORA_WEIGHT = re.compile(r".*\.layers\.\d+\..*\.lora_[AB]\.weight")


def is_worthwhile(folder: Path) -> bool:
    """Whether the weights are large and all in bf16. It reads their files, since a config may name another dtype."""
    if (folder / "adapter_config.json").exists():
        return False  # Transformers loads this adapter too, in the model's type.
    try:
        names = files_in(folder, str(folder))
    except StageError:
        return False  # Laid out in some other way, which Transformers may still know.
    files = [folder / name for name in names if name.endswith(".safetensors")]
    is_large = sum(file.stat().st_size for file in files) >= _MIN_BYTES_SAVED
    return is_large and set(_saved_dtypes(files).values()) == {"BF16"}


def compute_in_fp32(model: Any) -> None:
    """Make a model that was loaded in bf16 compute in fp32. Its linear layers are left to `fuse_layers`."""
    model.get_input_embeddings().__class__ = _UpcastingEmbedding
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data = parameter.data.float()


def supports_adapter(adapter: Path) -> bool:
    """False for the kinds of adapter that read, copy or change the base weights, and so need them in fp32."""
    names = _saved_dtypes(adapter.glob("adapter_model.safetensors"))
    config = vars(PeftConfig.from_pretrained(str(adapter)))
    if config.get("target_parameters") or config.get("init_lora_weights") not in (True, False, "gaussian"):
        return False
    return bool(names) and all(map(_PLAIN_LORA_WEIGHT.fullmatch, names))


@contextmanager
def fp32_placeholders(model: torch.nn.Module) -> Iterator[None]:
    """Swap bf16 weights for empty fp32 ones. PEFT rounds a new adapter to their dtype, and does not read them."""
    held = {weight: weight.data for weight in model.parameters() if weight.dtype == torch.bfloat16}
    for weight in held:
        weight.data = torch.zeros(()).expand(weight.shape)
    try:
        yield
    finally:
        for weight, data in held.items():
            weight.data = data


class _UpcastingEmbedding(torch.nn.Embedding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input).float()


def _saved_dtypes(paths: Iterable[Path]) -> dict[str, str]:
    types: dict[str, str] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            types |= {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118 - not a dict
    return types
