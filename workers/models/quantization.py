"""QLoRA's base: every linear layer but the head in bitsandbytes' NF4."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import transformers
from peft.import_utils import is_bnb_4bit_available, is_bnb_available

from workers.models.tuning import QUANTIZATION, why_not_quantizable
from workers.stage.errors import StageError

if TYPE_CHECKING:
    from workers.models.policy import Policy


def loading_options(dtype: torch.dtype) -> dict[str, Any]:
    if why := why_not_quantizable():
        raise StageError(why)
    config: Any = transformers.BitsAndBytesConfig
    return {"quantization_config": config(**QUANTIZATION, bnb_4bit_compute_dtype=dtype)}


@contextmanager
def no_needless_import() -> Iterator[None]:
    """Wherever bitsandbytes is installed, PEFT imports it to add any adapter, which takes over a second."""
    if "bitsandbytes" in sys.modules:  # As it is for every quantized model.
        yield
        return
    sys.modules["bitsandbytes"] = None  # type: ignore[assignment]
    try:
        _forget_availability()
        yield
    finally:
        del sys.modules["bitsandbytes"]
        _forget_availability()


def _forget_availability() -> None:
    for answer in (is_bnb_available, is_bnb_4bit_available):
        answer.cache_clear()


def keep_trainable_layout(model: torch.nn.Module) -> None:
    """On some CPUs, the first pass in evaluation mode would repack the weights for a bf16 kernel with no backward."""
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def dequantized(policy: "Policy") -> Iterator[tuple[str, torch.Tensor]]:
    """Each 4-bit weight as the model computes with it, named as in a model without an adapter."""
    from bitsandbytes.functional import dequantize_4bit

    for name, weight in quantized_weights(policy.model).items():
        yield name, dequantize_4bit(weight.data, weight.quant_state).to(policy.dtype)


def quantized_weights(model: torch.nn.Module) -> dict[str, Any]:
    found = model.named_parameters()
    return {name.replace(".base_layer", ""): weight for name, weight in found if hasattr(weight, "quant_state")}


def rounded_to_4_bits(weight: torch.Tensor) -> torch.Tensor:
    """What `dequantized` would give for this weight."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    kind, twice = QUANTIZATION["bnb_4bit_quant_type"], QUANTIZATION["bnb_4bit_use_double_quant"]
    rounded: torch.Tensor = dequantize_4bit(*quantize_4bit(weight, quant_type=kind, compress_statistics=twice))
    return rounded
