"""An adapter's weights, named as the base checkpoint names its layers."""

import json
from pathlib import Path
from typing import Any

import torch

_TRAINED, _IN_CHECKPOINT = "base_model.model.model.", "base_model.model.model.language_model."
_SHORTENED_BY_PEFT = ("qwen3_5_text", "qwen3_5_moe_text")


def named_as_in_checkpoint(weights: dict[str, torch.Tensor], model: Any, folder: Path) -> dict[str, torch.Tensor]:
    """We train a multimodal checkpoint's language model alone, where its layers have shorter names.

    vLLM would pass over weights of those names without an error.
    """
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if "vision_config" not in config or hasattr(model.config, "vision_config"):
        return weights
    return {name.replace(_TRAINED, _IN_CHECKPOINT, 1): tensor for name, tensor in weights.items()}


def named_for_saving(weights: dict[str, torch.Tensor], model: Any, folder: Path) -> dict[str, torch.Tensor]:
    """The checkpoint's names wherever PEFT shortens them again as it loads, so that one file suits it and vLLM."""
    is_plain_lora = all(name.endswith((".lora_A.weight", ".lora_B.weight")) for name in weights)
    suits_both = is_plain_lora and model.config.model_type in _SHORTENED_BY_PEFT
    return named_as_in_checkpoint(weights, model, folder) if suits_both else weights
