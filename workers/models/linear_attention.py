"""The fast kernels of models with linear attention, such as Qwen3.5."""

import importlib.util
import sys
from typing import Any

import torch


def choose_kernels(config: Any, device: torch.device) -> None:
    """Call it before the model's code is imported, which is when Transformers looks for the kernels."""
    if "linear_attention" not in (getattr(config, "layer_types", None) or ()):
        return
    if device.type != "cuda":
        # Transformers would call them on a CPU too, where they fail. None makes the import fail instead.
        for package in ("fla", "causal_conv1d"):
            sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    elif importlib.util.find_spec("fla") is None:
        print(
            "Warning: this model's linear attention runs without its fast kernels. "
            "In the project's folder, run: pip install --constraint constraints.txt '.[linear-attention]'",
            flush=True,
        )
