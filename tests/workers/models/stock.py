"""The reference for the fast paths."""

import copy

import torch
from peft.tuners import lora


def stock_copy(policy):
    """The policy's model with the layers and the attention that its libraries give it."""
    model = copy.deepcopy(policy.model)
    model.set_attn_implementation("eager")
    for layer in model.modules():
        if type(layer).__module__.startswith("workers."):
            layer.__class__ = lora.Linear if isinstance(layer, lora.Linear) else torch.nn.Linear
    return model
