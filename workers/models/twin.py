"""An adapter's weights apart from the model, and a second policy that costs no second model."""

import copy
import dataclasses

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict

from workers.models.policy import Policy

Weights = dict[str, torch.Tensor]
"""An adapter's tensors, named as in its file."""


def snapshot(policy: Policy) -> Weights:
    """A copy of the adapter as it is now."""
    state = get_peft_model_state_dict(policy.adapter, save_embedding_layers=False)
    return {name: tensor.detach().clone() for name, tensor in state.items()}


def set_weights(policy: Policy, weights: Weights) -> None:
    set_peft_model_state_dict(policy.adapter, dict(weights))


def twin(policy: Policy) -> Policy:
    """A policy with an adapter of its own, on the very same base weights. Training one leaves the other as it is."""
    trained = policy.adapter.base_model.prefix
    shared = {
        id(tensor): tensor
        for name, tensor in policy.model.named_parameters()
        if not tensor.requires_grad and trained not in name
    }
    model, adapter = copy.deepcopy((policy.model, policy.adapter), shared)
    return dataclasses.replace(policy, model=model.requires_grad_(False), adapter=adapter)
