"""Gives a model its PEFT adapter, new or saved, and knows the names of the adapter's weights in a file."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, PeftModel, PeftType, get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError

from workers.models.artifact import Artifact
from workers.models.tuning import LoraOptions
from workers.stage.errors import StageError

if TYPE_CHECKING:
    from workers.models.policy import Policy

_TRAINED, _IN_CHECKPOINT = "base_model.model.model.", "base_model.model.model.language_model."


def add_lora(model: Any, rank: int, alpha: int, options: LoraOptions) -> Any:
    names = {layer: name for name, layer in model.named_modules()}
    targets = options.targets if isinstance(options.targets, str) else list(options.targets)
    # PEFT objects only if none of them is found.
    for target in [] if isinstance(targets, str) else targets:
        if not any(f".{name}".endswith(f".{target}") for name in names.values()):
            known = sorted(
                {name.rpartition(".")[2] for layer, name in names.items() if isinstance(layer, torch.nn.Linear)}
            )
            raise StageError(f"lora_targets names {target}, which the model lacks. It has {', '.join(known)}.")
    variants: dict[str, Any] = {"use_rslora": options.rslora, "use_dora": options.dora}
    if options.embeddings:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        variants["modules_to_save"] = [names[layer].rpartition(".")[2] for layer in ends]
        variants["ensure_weight_tying"] = ends[0].weight is ends[1].weight
    try:
        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, task_type="CAUSAL_LM", **variants)
        return get_peft_model(model, config).eval()
    except ValueError as error:
        raise StageError(f"PEFT cannot add this LoRA: {' '.join(str(error).split())[:300]}") from None


def add_dropout(adapter: Any, probability: float) -> list[torch.nn.Module]:
    """Returns the new layers, which are off."""
    adapter.peft_config["default"].lora_dropout = probability
    layers = [layer for layer in adapter.modules() if isinstance(layer, LoraLayer)]
    for layer in layers:
        layer.lora_dropout["default"] = torch.nn.Dropout(probability).eval()
    return [layer.lora_dropout["default"] for layer in layers]


def load(policy: "Policy", *, trainable: bool) -> Any:
    """The adapter of the policy's artifact."""
    folder = policy.artifact.folder
    with warnings.catch_warnings():
        # PEFT only warns of weights that the file lacks, and leaves them untrained.
        warnings.filterwarnings("error", message=".*missing adapter keys")
        return PeftModel.from_pretrained(
            policy.model,
            str(folder),
            is_trainable=trainable,
            torch_device=str(policy.device),
            # PEFT would otherwise warn of the second names that `save_adapter` adds.
            key_mapping={r"^model\.language_model\.": "model."} if is_text_part(policy) else None,
        ).eval()


@contextmanager
def explaining_failure(saved: Artifact) -> Iterator[None]:
    """Turns an error in loading that adapter into a message for the user."""
    if (kind := saved.adapter_config.get("peft_type")) not in [*PeftType]:
        raise StageError(f"the adapter in {saved.folder} has the peft_type {kind!r}, which this PEFT does not know.")
    try:
        yield
    except (SafetensorError, json.JSONDecodeError) as error:
        raise StageError(f"the adapter in {saved.folder} is damaged: {error}. Train it again.") from None
    except (ValueError, RuntimeError, UserWarning) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        cause = " ".join(str(error).split())[:300]
        raise StageError(f"the adapter in {saved.folder} does not fit {saved.base.id}: {cause}") from None


def names_in_model(adapter: Any) -> dict[str, str] | None:
    """Maps each tensor's name in the adapter's file to its name in the model. PEFT takes 0.3 s to say.

    None for a kind of adapter whose file is computed from its tensors.
    """
    state = adapter.state_dict()
    names = {id(tensor): name for name, tensor in state.items()}
    saved = get_peft_model_state_dict(adapter, dict(state), save_embedding_layers=False)
    found = {in_file: names[id(tensor)] for in_file, tensor in saved.items() if id(tensor) in names}
    return found if len(found) == len(saved) else None


def is_plain_lora(layer: Any) -> bool:
    """Whether a LoRA layer is just two matrices beside a linear layer: no DoRA or other variant, and no bias."""
    return isinstance(layer.base_layer, torch.nn.Linear) and not (layer.lora_variant or any(layer.lora_bias.values()))


def named_as_in_checkpoint(policy: "Policy", weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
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
