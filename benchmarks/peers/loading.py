"""Loads a peer's model with the precision and the attention kernels that the product chooses on the same device."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM


def load_model(name: str, device: str) -> Any:
    dtype = torch.float32
    if device == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        # It builds a plan for each new shape, which would slow every token that the peer samples.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device)
