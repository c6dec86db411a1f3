"""A policy's trained weights apart from the model: its adapter's, or all of them. Copies of them, and of the policy."""

import copy
import dataclasses
from typing import TYPE_CHECKING

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict

from workers.models.sharding import local_part, own_rows, whole

if TYPE_CHECKING:
    from workers.models.policy import Policy

TrainedWeights = dict[str, torch.Tensor]
"""An adapter's tensors, named as in its file, or a whole model's, named as in the model."""


def live_weights(policy: "Policy") -> TrainedWeights:
    """The trained weights themselves, not copies, and so in shards if the policy is sharded."""
    if policy.gathered is not None:
        return policy.gathered
    if policy.adapter is None:
        return {name: weight.detach() for name, weight in policy.model.named_parameters()}
    if policy.names_in_model is None:
        return dict(get_peft_model_state_dict(policy.adapter, save_embedding_layers=False))
    state = policy.adapter.state_dict()
    return {in_file: state[in_model] for in_file, in_model in policy.names_in_model.items()}


def snapshot(policy: "Policy", *, keep: bool = True) -> TrainedWeights:
    """A copy of the weights as they are now. Full weights go to the host, in the dtype that they compute in.

    Every rank of a sharded policy must call it, even one that will not `keep` the copy and so gets nothing.
    """
    if policy.sharding:
        policy.sharding.catch_up()
    copies = {}
    for name, tensor in live_weights(policy).items():
        found = whole(tensor).detach()
        if keep:
            copies[name] = found.clone() if policy.adapter else found.to("cpu", policy.dtype, copy=True)
    return copies


def set_weights(policy: "Policy", weights: TrainedWeights) -> None:
    if policy.adapter and policy.names_in_model is None:
        set_peft_model_state_dict(policy.adapter, dict(weights))
        return
    for name, tensor in live_weights(policy).items():
        local_part(tensor).copy_(own_rows([weights[name]], tensor))


def frozen_copy(policy: "Policy") -> "Policy":
    """A second policy, which training the first leaves as it is. They share the base weights under an adapter."""
    assert not policy.sharding, "FSDP's modules cannot be copied"
    trained = policy.adapter.base_model.prefix if policy.adapter else ""
    shared = {
        id(tensor): tensor
        for name, tensor in policy.model.named_parameters()
        if not tensor.requires_grad and trained not in name
    }
    model, adapter = copy.deepcopy((policy.model, policy.adapter), shared)
    return dataclasses.replace(policy, model=model.requires_grad_(False), adapter=adapter)
