"""Writes a policy's trained weights, as a folder that plain PEFT or Transformers loads."""

import copy
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import save_file
from transformers import GenerationConfig

from workers.chat.renderer import Renderer
from workers.models.adapters import named_as_in_checkpoint
from workers.models.artifact import WEIGHTS_FOLDERS
from workers.models.snapshots import live_weights
from workers.models.tuning import QUANTIZATION, QUANTIZATION_FILE
from workers.stage.files import replacing_folder, write_json

if TYPE_CHECKING:
    from workers.models.policy import Policy

_SHARD_SIZE = "5GB"


def save_adapter(policy: "Policy", folder: Path) -> None:
    config = copy.copy(policy.adapter.peft_config["default"])
    config.base_model_name_or_path, config.revision = policy.source.id, policy.source.revision
    config.inference_mode = True
    if isinstance(config.target_modules, set):  # Its order would differ from process to process.
        config.target_modules = sorted(config.target_modules)
    state = live_weights(policy)
    # Under their trained and their checkpoint names. PEFT and vLLM each take those that they know.
    state = named_as_in_checkpoint(policy, state) | state
    with replacing_folder(folder) as partial:
        config.save_pretrained(str(partial))
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}  # Tied ones may not be shared.
        save_file(copies, partial / "adapter_model.safetensors", metadata={"format": "pt"})
        if policy.tuning == "qlora":
            write_json(partial / QUANTIZATION_FILE, QUANTIZATION)


def save_full(policy: "Policy", folder: Path) -> None:
    """In the dtype that it computed in, so that it is the very model which was trained and validated."""
    model = policy.model
    weights = live_weights(policy)
    in_model = dict(model.named_parameters(remove_duplicate=False))
    buffers = {name: tensor for name, tensor in model.state_dict().items() if name not in in_model}
    with replacing_folder(folder) as partial, for_serving(model, policy.renderer, partial):
        model.save_pretrained(partial, state_dict=weights | buffers, max_shard_size=_SHARD_SIZE)
        model.config.dtype = policy.dtype  # A sharded model holds its weights in fp32.
        model.config.save_pretrained(partial)
    # An earlier run's adapter in this stage's folder would be taken for the result.
    shutil.rmtree(folder.with_name(WEIGHTS_FOLDERS["adapter"]), ignore_errors=True)


@contextmanager
def for_serving(model: Any, renderer: Renderer, folder: Path) -> Iterator[None]:
    """Adds the tokenizer and the generation config to the model that is saved in `folder` meanwhile."""
    # Or `generate` would run past the token with which training ended each reply.
    model.generation_config.eos_token_id = sorted(renderer.stop_ids)
    # `save_pretrained` refuses settings that load well, such as a temperature without do_sample.
    generation, model.generation_config = model.generation_config, GenerationConfig()  # type: ignore[no-untyped-call]
    yield
    generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", weights)  # safetensors lets only the owner read them.
    renderer.tokenizer.save_pretrained(folder)
