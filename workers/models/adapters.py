"""An adapter's weights apart from the model: copies of them, and their names in a file."""

import copy
import dataclasses
import json
from typing import TYPE_CHECKING, Any

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict

if TYPE_CHECKING:
    from workers.models.policy import Policy

_TRAINED, _IN_CHECKPOINT = "base_model.model.model.", "base_model.model.model.language_model."

AdapterWeights = dict[str, torch.Tensor]
"""An adapter's tensors, named as in its file."""


def snapshot(policy: "Policy") -> AdapterWeights:
    """A copy of the adapter as it is now."""
    state = get_peft_model_state_dict(policy.adapter, save_embedding_layers=False)
    return {name: tensor.detach().clone() for name, tensor in state.items()}


def set_weights(policy: "Policy", weights: AdapterWeights) -> None:
    set_peft_model_state_dict(policy.adapter, dict(weights))


def clone_adapter(policy: "Policy") -> "Policy":
    """A policy with a second, frozen adapter on shared base weights. Training the first leaves it as it is."""
    trained = policy.adapter.base_model.prefix
    shared = {
        id(tensor): tensor
        for name, tensor in policy.model.named_parameters()
        if not tensor.requires_grad and trained not in name
    }
    model, adapter = copy.deepcopy((policy.model, policy.adapter), shared)
    return dataclasses.replace(policy, model=model.requires_grad_(False), adapter=adapter)


def is_plain_lora(layer: Any) -> bool:
    """Whether a LoRA layer is just two matrices beside a linear layer: no DoRA or other variant, and no bias."""
    return isinstance(layer.base_layer, torch.nn.Linear) and not (layer.lora_variant or any(layer.lora_bias.values()))


def named_as_in_checkpoint(policy: "Policy", weights: AdapterWeights) -> AdapterWeights:
    """Restore the prefix that layers lose when a multimodal checkpoint's language model is trained alone.

    vLLM would skip weights with the shorter names without an error.
    """
    if not is_text_part(policy):
        return weights
    return {name.replace(_TRAINED, _IN_CHECKPOINT, 1): tensor for name, tensor in weights.items()}


def is_text_part(policy: "Policy") -> bool:
    """Whether the model is the language model of a multimodal checkpoint."""
    config = json.loads((policy.source.folder / "config.json").read_text(encoding="utf-8"))
    return "vision_config" in config and not hasattr(policy.model.config, "vision_config")
