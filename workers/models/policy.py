"""A loaded model, with its adapter and its renderer."""

import copy
import functools
import json
import resource
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, PeftModel, PeftType, get_peft_model
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers.utils import logging as transformers_logging

from workers.chat.renderer import Renderer
from workers.models import adapters, cpu, gpu_layers
from workers.models.adapters import is_text_part, named_as_in_checkpoint
from workers.models.artifact import Artifact, LocalBase, find_base, find_trained
from workers.models.devices import choose_device, free_memory, granted_share, limit_memory
from workers.models.init import require_base_of_a_branch
from workers.models.loading import LLAMA_LIKE, load_model
from workers.models.memory import MAX_PREFILL_TOKENS, Footprint
from workers.models.packing import MicroBatch, pack
from workers.models.tokenizer import load_renderer
from workers.stage.errors import StageError
from workers.stage.files import replacing_folder
from workers.stage.startup import collect_as_usual

if TYPE_CHECKING:  # The trainer benchmark loads models where pydantic is not installed.
    from workers.models.settings import ModelStageSettings

_CPU_TOKEN_BUDGET = 1024


@dataclass
class Policy:
    model: Any
    """The Transformers model. An adapter's layers live inside it."""
    dtype: torch.dtype
    """What it computes in. On a CPU its frozen weights may be stored in bf16."""
    renderer: Renderer
    source: LocalBase
    artifact: Artifact
    """The model as it was loaded, before any training here."""
    max_length: int
    micro_batch_tokens: int | None
    """None leaves it to the device."""
    gpu_share: float = 1.0
    """How much of its GPU's memory this process may take."""
    is_capped: bool = False
    """Whether torch's allocator is held to `gpu_share`."""
    concurrent_passes: int = 1
    """2 while a thread samples beside training. Each then takes half of what is free."""
    adapter: Any = None
    """The PEFT wrapper of `model`, if it has an adapter."""

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @functools.cached_property
    def names_in_model(self) -> dict[str, str] | None:
        """Of the adapter's tensors. Ask only once it has its adapter."""
        return adapters.names_in_model(self.adapter)

    @property
    def supports_prefix_trees(self) -> bool:
        """Whether an attention mask alone decides what a token sees: no recurrent layers, no sliding windows."""
        kinds = set(getattr(self.model.config, "layer_types", None) or ["full_attention"])
        return self.model.config.model_type in LLAMA_LIKE and kinds == {"full_attention"}

    @property
    def token_budget(self) -> int:
        """The most tokens in one forward pass, unless the learner has chosen by what fits."""
        return self.micro_batch_tokens or (MAX_PREFILL_TOKENS if self.device.type == "cuda" else _CPU_TOKEN_BUDGET)

    @property
    def footprint(self) -> Footprint | None:
        """None on a CPU, and for an architecture on which the estimate has not been checked."""
        if self.device.type != "cuda" or not self.supports_prefix_trees:
            return None
        rank = getattr(self.adapter.peft_config["default"], "r", 0) if self.adapter else 0
        return Footprint.from_config(self.model.config.to_dict(), rank, str(self.dtype).removeprefix("torch."))

    def claim_memory(self, footprint: Footprint) -> int:
        """The bytes that a pass may use. Also caps the process at its share of the GPU, if one sequence fits that."""
        room = free_memory(self.device, self.gpu_share)
        if self.gpu_share < 1 and room >= footprint.optimizer + footprint.training_pass(self.max_length, True):
            self.is_capped = True
            limit_memory(self.device, self.gpu_share)
        return room // self.concurrent_passes

    @contextmanager
    def ceding_gpu_share(self, share: float) -> Iterator[None]:
        """Leave a share of the GPU's memory to another process, such as vLLM."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        own = self.gpu_share
        self.gpu_share -= share
        limit_memory(self.device, self.gpu_share if self.is_capped else 1 - share)
        try:
            yield
        finally:
            self.gpu_share = own
            limit_memory(self.device, own if self.is_capped else 1)

    def pack(self, sequences: Sequence[Sequence[int]], budget: int | None = None) -> list[MicroBatch]:
        hidden_size = self.model.config.hidden_size if self.supports_prefix_trees else None
        return pack(sequences, budget or self.token_budget, hidden_size, on_cpu=self.device.type == "cpu")

    def halve_token_budget(self, sequences: Sequence[Sequence[int]], budget: int) -> int | None:
        """The budget to try after running out of memory. None if the largest pass was one sequence already."""
        largest = max(len(batch.trees) * batch.width for batch in self.pack(sequences, budget))
        if largest <= max(map(len, sequences)):
            return None
        print(f"Out of memory at {largest} tokens in a micro-batch: trying {largest // 2}", flush=True)
        return largest // 2

    def peak_memory_bytes(self) -> int:
        """Of tensors on a GPU, and of the whole process on a CPU."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def add_lora(self, rank: int, alpha: int, seed: int) -> None:
        torch.manual_seed(seed)
        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
        with self._adding_adapter(None):
            self.adapter = get_peft_model(self.model, config).eval()

    def load_adapter(self, folder: Path, *, trainable: bool) -> None:
        self.artifact = replace(find_trained(folder), base=self.source)
        found = self.artifact.folder
        require_base_of_a_branch(found, self.source)
        try:
            if (kind := self.artifact.adapter_config.get("peft_type")) not in [*PeftType]:
                raise StageError(f"the adapter in {found} has the peft_type {kind!r}, which this PEFT does not know.")
            with self._adding_adapter(found), warnings.catch_warnings():
                # PEFT only warns of weights that the file lacks, and leaves them untrained.
                warnings.filterwarnings("error", message=".*missing adapter keys")
                self.adapter = PeftModel.from_pretrained(
                    self.model,
                    str(found),
                    is_trainable=trainable,
                    torch_device=str(self.device),
                    # PEFT would otherwise warn of the second names that `save_adapter` adds.
                    key_mapping={r"^model\.language_model\.": "model."} if is_text_part(self) else None,
                ).eval()
        except (SafetensorError, json.JSONDecodeError) as error:
            raise StageError(f"the adapter in {found} is damaged: {error}. Train it again.") from None
        except (ValueError, RuntimeError, UserWarning) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            cause = " ".join(str(error).split())[:300]
            raise StageError(f"the adapter in {found} does not fit {self.source.id}: {cause}") from None
        if any(p.requires_grad and p.dtype == torch.float16 for p in self.model.parameters()):
            raise StageError(
                f"the adapter in {found} trains some of the model's own weights, which AdamW cannot do in fp16. "
                "Set gpu_dtype=float32."
            )

    def save(self, stage: Path, method: str) -> None:
        """Hand on the model that `method` has trained, in the folder `stage`."""
        trained = self.artifact.child(method, "adapter", stage)
        self.save_adapter(trained.folder)
        trained.write(stage)

    def save_adapter(self, folder: Path) -> None:
        config = copy.copy(self.adapter.peft_config["default"])
        config.base_model_name_or_path, config.revision = self.source.id, self.source.revision
        config.inference_mode = True
        if isinstance(config.target_modules, set):  # Its order would differ from process to process.
            config.target_modules = sorted(config.target_modules)
        state = adapters.live_weights(self)
        # Under their trained and their checkpoint names. PEFT and vLLM each take those that they know.
        served = named_as_in_checkpoint(self, state)
        state |= {name: tensor.clone() for name, tensor in served.items() if name not in state}
        with replacing_folder(folder) as partial:
            config.save_pretrained(str(partial))
            save_file(state, partial / "adapter_model.safetensors", metadata={"format": "pt"})

    @contextmanager
    def _adding_adapter(self, saved: Path | None) -> Iterator[None]:
        """Gives the adapter that PEFT adds meanwhile the device's fast layers."""
        if self.device.type == "cpu":
            with cpu.adding_adapter(self.model, saved):
                yield
        else:
            yield
            gpu_layers.fuse_lora(self.model)


def load_policy(settings: "ModelStageSettings") -> Policy:
    """The base model, in evaluation mode for good: dropout would make training and sampling disagree."""
    transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    source = find_base(settings.model)
    device = choose_device(settings.device)
    asked = min(1.0, getattr(settings, "gpus", None) or 1.0)
    share = granted_share(asked)
    # Less than `gpus` was granted for `gpu_memory`. Running out of that brings a whole card, and spares the neighbours.
    if is_capped := share < asked:
        limit_memory(device, share)
    if device.type == "cuda":
        # cuDNN builds a plan for each new shape, and nearly every pass here has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    model, dtype = load_model(source, device, settings.gpu_dtype)
    collect_as_usual()
    renderer = load_renderer(source.folder, settings.chat_template_kwargs)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or settings.max_length
    max_length, tokens = min(settings.max_length, context), settings.micro_batch_tokens
    return Policy(model, dtype, renderer, source, Artifact(source), max_length, tokens, share, is_capped)
