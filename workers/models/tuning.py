"""Which of a model's weights are trained, and how the others are held."""

import importlib.util
from dataclasses import dataclass
from typing import Literal

Tuning = Literal["lora", "qlora", "full"]

QUANTIZATION = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
"""QLoRA's base, as arguments of Transformers' `BitsAndBytesConfig`."""
QUANTIZATION_FILE = "adapter_quantization.json"
"""Holds those arguments beside an adapter that was trained on such a base, so that it travels with every copy."""


@dataclass(frozen=True)
class LoraOptions:
    targets: str | tuple[str, ...] = "all-linear"
    rslora: bool = False
    dora: bool = False
    embeddings: bool = False


USUAL_LORA = LoraOptions()
USUAL_RANK = 16


def why_not_quantizable() -> str | None:
    if importlib.util.find_spec("bitsandbytes"):
        return None
    return "QLoRA needs bitsandbytes, which is not installed. In the project's folder, run: pip install '.[qlora]'"
