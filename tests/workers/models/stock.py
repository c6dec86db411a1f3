"""The reference for the fast paths."""

import copy

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM


def stock_copy(policy):
    """The policy's weights in fp32, in the layers and the attention that its libraries give it."""
    model = AutoModelForCausalLM.from_pretrained(policy.source.folder, dtype=torch.float32, attn_implementation="eager")
    get_peft_model(model, copy.deepcopy(policy.adapter.peft_config["default"]))
    model.load_state_dict(policy.model.state_dict())
    return model.eval()
