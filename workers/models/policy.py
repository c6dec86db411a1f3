"""A loaded model, with its adapter and its renderer."""

import copy
import inspect
import json
import os
import resource
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, PeftModel, PeftType, get_peft_model, get_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from workers.chat.renderer import Renderer
from workers.models import attention, gpu_layers
from workers.models.adapters import named_for_saving, shortening
from workers.models.artifact import Artifact, LocalBase, find_base, find_trained
from workers.models.cpu import bf16_storage
from workers.models.cpu.linear import fuse_layers
from workers.models.cpu.mlp import keep_fewer_activations
from workers.models.cpu.products import on_x86
from workers.models.devices import compute_dtype, free_memory, limit_memory
from workers.models.linear_attention import choose_kernels
from workers.models.memory import MAX_PREFILL_TOKENS, Footprint
from workers.models.packing import MicroBatch, pack
from workers.stage.errors import StageError
from workers.stage.files import replacing_folder
from workers.stage.startup import collect_as_usual

if TYPE_CHECKING:  # The trainer benchmark loads models where pydantic is not installed.
    from workers.models.settings import ModelStageSettings

# Fast paths are for architectures that the tests compare with a naive forward pass. All others take the plain path.
_ATTENTION_ONLY = {"llama", "qwen2", "qwen3"}
_LINEAR_HEAD = {*_ATTENTION_ONLY, "qwen3_5_text"}
_CPU_PASS_TOKENS = 1024


@dataclass
class Policy:
    model: Any
    """The Transformers model. An adapter's layers live inside it."""
    dtype: torch.dtype
    """What it computes in. On a CPU its frozen weights may be held in a narrower type."""
    renderer: Renderer
    source: LocalBase
    artifact: Artifact
    """The model as it was loaded, before any training here."""
    max_length: int
    micro_batch_tokens: int | None
    """None leaves it to the device."""
    gpu_share: float = 1.0
    """How much of its GPU's memory this process may take."""
    concurrent_passes: int = 1
    """2 while a thread samples beside training. Each then takes half of what is free."""
    adapter: Any = None
    """The PEFT wrapper of `model`, if it has an adapter."""

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @property
    def supports_prefix_trees(self) -> bool:
        """Whether an attention mask alone decides what a token sees: no recurrent layers, no sliding windows."""
        kinds = set(getattr(self.model.config, "layer_types", None) or ["full_attention"])
        return self.model.config.model_type in _ATTENTION_ONLY and kinds == {"full_attention"}

    @property
    def has_linear_head(self) -> bool:
        """Whether the logits are just the head's output, neither scaled nor capped."""
        return self.model.config.model_type in _LINEAR_HEAD

    @property
    def token_budget(self) -> int:
        """The most in one forward pass, unless the learner has chosen by what fits."""
        return self.micro_batch_tokens or (MAX_PREFILL_TOKENS if self.device.type == "cuda" else _CPU_PASS_TOKENS)

    @property
    def footprint(self) -> Footprint | None:
        """None on a CPU, and for an architecture on which the estimate has not been checked."""
        if self.device.type != "cuda" or not self.supports_prefix_trees:
            return None
        rank = getattr(self.adapter.peft_config["default"], "r", 0) if self.adapter else 0
        return Footprint.from_config(self.model.config.to_dict(), rank, str(self.dtype).removeprefix("torch."))

    def claim_memory(self, footprint: Footprint) -> int:
        """The bytes that a pass may fill. It is then held to its share, unless that is too small for one sequence."""
        room = free_memory(self.device, self.gpu_share)
        if self.gpu_share < 1 and room >= footprint.optimizer + footprint.training_pass(self.max_length, True):
            limit_memory(self.device, self.gpu_share)
        return room // self.concurrent_passes

    @contextmanager
    def ceding_gpu_share(self, share: float) -> Iterator[None]:
        """Keep off a share of the GPU, which another process takes."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        own = self.gpu_share
        self.gpu_share -= share
        limit_memory(self.device, 1 - share)
        try:
            yield
        finally:
            self.gpu_share = own
            limit_memory(self.device, 1)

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
        """The most so far: of tensors on a GPU, of the whole process on a CPU."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def upcast(self) -> None:
        """Hold the weights in the type that the model computes in, for those who read or change them."""
        if self.device.type == "cpu":
            self.model.float()

    def add_lora(self, rank: int, alpha: int, seed: int) -> None:
        torch.manual_seed(seed)
        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
        with bf16_storage.fp32_placeholders(self.model):
            self.adapter = get_peft_model(self.model, config).eval()
        self._fuse_adapter()

    def load_adapter(self, folder: Path, *, trainable: bool) -> None:
        self.artifact = replace(find_trained(folder), base=self.source)
        found = self.artifact.folder
        try:
            if (kind := json.loads((found / "adapter_config.json").read_bytes()).get("peft_type")) not in [*PeftType]:
                raise StageError(f"the adapter in {found} has the peft_type {kind!r}, which this PEFT does not know.")
            if not bf16_storage.supports_adapter(found):
                self.upcast()
            with warnings.catch_warnings():
                # PEFT only warns of weights that the file lacks, and leaves them untrained.
                warnings.filterwarnings("error", message=".*missing adapter keys")
                self.adapter = PeftModel.from_pretrained(
                    self.model,
                    str(found),
                    is_trainable=trainable,
                    torch_device=str(self.device),
                    key_mapping=shortening(self.model, self.source.folder),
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
        self._fuse_adapter()

    def save(self, stage: Path, method: str) -> None:
        """Hand on the model that `method` has trained, in the folder `stage`."""
        trained = self.artifact.child(method, "adapter", stage)
        self.save_adapter(trained.folder)
        trained.write(stage)

    def save_adapter(self, folder: Path) -> None:
        config = copy.copy(self.adapter.peft_config["default"])
        config.base_model_name_or_path, config.revision = self.source.id, self.source.revision
        config.inference_mode = True
        state = get_peft_model_state_dict(self.adapter, save_embedding_layers=False)
        state = named_for_saving(state, self.model, self.source.folder)
        with replacing_folder(folder) as partial:
            config.save_pretrained(str(partial))
            save_file(state, partial / "adapter_model.safetensors", metadata={"format": "pt"})

    def _fuse_adapter(self) -> None:
        (gpu_layers.fuse_lora if self.device.type == "cuda" else fuse_layers)(self.model)


def load_policy(settings: "ModelStageSettings") -> Policy:
    """The base model, in evaluation mode for good: dropout would make training and sampling disagree."""
    transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    source = find_base(settings.model)
    device = _choose_device(settings.device)
    if device.type == "cuda":
        # cuDNN builds a plan for each new shape, and nearly every pass here has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    model, dtype = _load_model(source, device, settings.gpu_dtype)
    collect_as_usual()
    stop_ids = model.generation_config.eos_token_id
    renderer = Renderer(
        AutoTokenizer.from_pretrained(source.folder, local_files_only=True),
        settings.chat_template_kwargs,
        [stop_ids] if isinstance(stop_ids, int) else stop_ids or [],
    )
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or settings.max_length
    share = min(1.0, getattr(settings, "gpus", None) or 1.0)
    max_length = min(settings.max_length, context)
    return Policy(model, dtype, renderer, source, Artifact(source), max_length, settings.micro_batch_tokens, share)


def attention_options(config: Any) -> dict[str, Any]:
    """For `from_pretrained`. The default attention kernel leaves out a cap on attention scores without saying so."""
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {"attn_implementation": "eager"} if capped else {}


def _choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise StageError(
            f"device is cuda, but torch {torch.__version__} cannot use GPU {index} (CUDA_VISIBLE_DEVICES={visible}). "
            "It takes a CUDA build of torch that suits the driver in nvidia-smi: CUDA 13 needs driver 580 or later. "
            "On this machine, `python -m orchestrator plan` with the sweep prints what mends it. Or set device=cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _load_model(source: LocalBase, device: torch.device, gpu_dtype: str | None) -> tuple[Any, torch.dtype]:
    try:
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False).get_text_config()
        dtype = compute_dtype(device, config.model_type, gpu_dtype)
        print(f"Loading {source.id} on {device} in {str(dtype).removeprefix('torch.')}", flush=True)
        choose_kernels(config, device)
        tuned_for_cpu = device.type == "cpu" and config.model_type in _ATTENTION_ONLY and on_x86()
        stays_narrow = tuned_for_cpu and bf16_storage.is_worthwhile(source.folder)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source.folder,
            dtype=torch.bfloat16 if stays_narrow else dtype,
            device_map=device,
            output_loading_info=True,
            trust_remote_code=False,
            **attention_options(config),
        )
    except SafetensorError as error:
        raise StageError(f"the weights in {source.folder} are damaged: {error}. Copy or download them again.") from None
    except ValueError as error:
        cause = str(error).splitlines()[0]
        raise StageError(f"Transformers cannot load {source.id} as a causal language model: {cause}") from None
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise StageError(f"{source.id} lacks {len(missing)} weights, such as {missing[0]}, which would be random.")
    if "past_key_values" not in inspect.signature(model.forward).parameters:
        raise StageError(f"{source.id} is a {config.model_type} model, which has no key-value cache to sample with.")
    if config.model_type in _ATTENTION_ONLY:
        model.set_attn_implementation(attention.NAME)
        if device.type == "cuda":
            gpu_layers.fuse_norms(model)
    if stays_narrow:
        bf16_storage.compute_in_fp32(model)
    if tuned_for_cpu:
        keep_fewer_activations(model)
    fuse_layers(model.eval().requires_grad_(False))
    return model, dtype
