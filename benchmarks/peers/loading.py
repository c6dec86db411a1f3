"""Loads a peer's model in the precision that the product chooses on the same device."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM


def load_model(name: str, device: str) -> Any:
    in_bf16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if in_bf16 else torch.float32
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device)
