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
    return {name: tensor.detach().clone() for name, tensor in live_weights(policy).items()}


def live_weights(policy: "Policy") -> AdapterWeights:
    """The adapter's tensors, not copied."""
    if policy.names_in_model is None:
        return dict(get_peft_model_state_dict(policy.adapter, save_embedding_layers=False))
    state = policy.adapter.state_dict()
    return {in_file: state[in_model] for in_file, in_model in policy.names_in_model.items()}


def set_weights(policy: "Policy", weights: AdapterWeights) -> None:
    if policy.names_in_model is None:
        set_peft_model_state_dict(policy.adapter, dict(weights))
        return
    for name, tensor in live_weights(policy).items():
        tensor.copy_(weights[name])


def names_in_model(adapter: Any) -> dict[str, str] | None:
    """For the name of each tensor in the adapter's file. PEFT takes 0.3 s over this, too long to ask at every step.

    None for a kind of adapter whose file is computed from its tensors.
    """
    state = adapter.state_dict()
    names = {id(tensor): name for name, tensor in state.items()}
    saved = get_peft_model_state_dict(adapter, dict(state), save_embedding_layers=False)
    found = {in_file: names[id(tensor)] for in_file, tensor in saved.items() if id(tensor) in names}
    return found if len(found) == len(saved) else None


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
