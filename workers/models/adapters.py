"""An adapter's weights, named as the base checkpoint names its layers."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict

if TYPE_CHECKING:
    from workers.models.policy import Policy

_TRAINED, _IN_CHECKPOINT = "base_model.model.model.", "base_model.model.model.language_model."


def named_as_in_checkpoint(weights: dict[str, torch.Tensor], model: Any, folder: Path) -> dict[str, torch.Tensor]:
    """We train a multimodal checkpoint's language model alone, where its layers have shorter names.

    vLLM would pass over weights of those names without an error.
    """
    if not _is_taken_out(model, folder):
        return weights
    return {name.replace(_TRAINED, _IN_CHECKPOINT, 1): tensor for name, tensor in weights.items()}


def named_for_saving(weights: dict[str, torch.Tensor], model: Any, folder: Path) -> dict[str, torch.Tensor]:
    """Under both names, where they differ. PEFT and vLLM each take the ones that they know, and leave the others."""
    served = named_as_in_checkpoint(weights, model, folder)
    return weights | {name: tensor.clone() for name, tensor in served.items() if name not in weights}


def shortening(model: Any, folder: Path) -> dict[str, str] | None:
    """PEFT's `key_mapping`, with which it does not warn of the second names."""
    return {r"^model\.language_model\.": "model."} if _is_taken_out(model, folder) else None


def _is_taken_out(model: Any, folder: Path) -> bool:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    return "vision_config" in config and not hasattr(model.config, "vision_config")


AdapterWeights = dict[str, torch.Tensor]
"""An adapter's tensors, named as in its file."""


def snapshot(policy: "Policy") -> AdapterWeights:
    """A copy of the adapter as it is now."""
    state = get_peft_model_state_dict(policy.adapter, save_embedding_layers=False)
    return {name: tensor.detach().clone() for name, tensor in state.items()}


def set_weights(policy: "Policy", weights: AdapterWeights) -> None:
    set_peft_model_state_dict(policy.adapter, dict(weights))


def clone_adapter(policy: "Policy") -> "Policy":
    """A policy with an adapter of its own, on the very same base weights. Training one leaves the other as it is."""
    trained = policy.adapter.base_model.prefix
    shared = {
        id(tensor): tensor
        for name, tensor in policy.model.named_parameters()
        if not tensor.requires_grad and trained not in name
    }
    model, adapter = copy.deepcopy((policy.model, policy.adapter), shared)
    return dataclasses.replace(policy, model=model.requires_grad_(False), adapter=adapter)
