"""Saves a merged model, and reads it back, a part at a time. Its float32 copy would take twice the bf16 weights."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

_SHARD_BYTES = 500_000_000


def save_merged_shards(adapter: Any, dtype: torch.dtype, folder: Path) -> None:
    """Write the config and the weights of a PEFT model with plain LoRA. It is used up.

    For architectures whose weights have the same names in a checkpoint as in the model.
    """
    layers = {
        f"{name}.weight": layer
        for name, layer in adapter.get_base_model().named_modules()
        if isinstance(layer, LoraLayer)
    }
    model = adapter.unload()
    weights = dict(model.named_parameters())  # A tied head is left out, as in any checkpoint.

    def merged(name: str) -> torch.Tensor:
        return _merged_weight(layers[name]) if name in layers else weights[name].detach()

    shapes = {name: torch.empty(weight.shape, dtype=dtype, device="meta") for name, weight in weights.items()}
    split = split_torch_state_dict_into_shards(shapes, max_shard_size=_SHARD_BYTES)
    for file, names in split.filename_to_tensors.items():
        save_file({name: merged(name).to(dtype) for name in names}, folder / file, metadata={"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
    model.config.dtype, model.config.architectures = dtype, [type(model).__name__]
    model.config.save_pretrained(folder)


def load_from_disk(folder: Path) -> Any:
    """A model that computes in float32, and reads each layer from its file for the moment of its use."""
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)  # It warns of what was asked for.
    # Accelerate wants some part to be in memory.
    places = {"model.embed_tokens": "disk", "model.layers": "disk", "lm_head": "disk"}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map=places)


def _merged_weight(layer: Any) -> torch.Tensor:
    weight = layer.get_base_layer().weight
    weight.data = weight.data.float()
    layer.merge()
    merged: torch.Tensor = weight.data
    weight.data = torch.empty(0)
    return merged
