"""A loaded model, with its adapter and its renderer."""

import functools
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from transformers.utils import logging as transformers_logging

from workers.chat.renderer import Renderer
from workers.models import adapters, cpu, gpu_layers, quantization, saving
from workers.models.artifact import Artifact, LocalBase, find_base, find_trained
from workers.models.devices import choose_device, free_memory, granted_share, limit_memory
from workers.models.init import require_base_of_a_branch
from workers.models.loading import LLAMA_LIKE, has_cpu_layers, load_model
from workers.models.memory import MAX_PREFILL_TOKENS, Footprint, lora_options_of
from workers.models.packing import MicroBatch, pack
from workers.models.sharding import Sharding
from workers.models.snapshots import TrainedWeights, snapshot
from workers.models.tokenizer import load_renderer
from workers.models.tuning import USUAL_LORA, LoraOptions, Tuning
from workers.stage.errors import StageError
from workers.stage.startup import collect_as_usual

if TYPE_CHECKING:  # The trainer benchmark loads models where pydantic is not installed.
    from workers.models.settings import ModelStageSettings

T = TypeVar("T")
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
    tuning: Tuning = "lora"
    """Also lora for a frozen base model."""
    has_cpu_layers: bool = False
    dropouts: Sequence[torch.nn.Module] = ()
    sharding: Sharding | None = None
    gathered: TrainedWeights | None = None
    """The whole trained weights, once a sharded policy's training has ended."""

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @functools.cached_property
    def names_in_model(self) -> dict[str, str] | None:
        """The adapter's tensors' names in the model, by those in its file. Ask only once it has its adapter."""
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
        lora = self.adapter.peft_config["default"].to_dict() if self.adapter else {}
        dtype, shards = str(self.dtype).removeprefix("torch."), self.sharding.shards if self.sharding else 1
        config, rank = self.model.config.to_dict(), lora.get("r", 0)
        found = Footprint.from_config(config, rank, dtype, self.tuning, shards, lora_options_of(lora))
        return found and replace(found, lora_dropout=bool(self.dropouts))

    def claim_memory(self, footprint: Footprint, optimizer_held: int = 0) -> int:
        """The bytes for a pass and the optimizer, which has `optimizer_held` of them already.

        Also caps the process at its share of the GPU, if one sequence fits that.
        """
        room, least = free_memory(self.device, self.gpu_share), footprint.training_pass(self.max_length, True)
        if self.gpu_share < 1 and room + optimizer_held >= footprint.optimizer + least:
            self.is_capped = True
            limit_memory(self.device, self.gpu_share)
        return room // self.concurrent_passes + optimizer_held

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

    def run(self, compute: Callable[[], T]) -> T:
        """Every pass through the model goes through here, so that a sharded one has its weights."""
        return self.sharding.run(compute) if self.sharding else compute()

    def shard(self, device: torch.device) -> Sharding:
        """Spread a policy that was loaded on the host over the ranks. Each of them calls it."""
        if self.adapter and self.names_in_model is None:
            raise StageError("an adapter of this kind cannot be sharded. Set shard=false.")
        self.sharding = Sharding(self.model, device, self.dtype)
        if device.type == "cuda":
            gpu_layers.fuse_lora(self.model)
        return self.sharding

    def gather(self, *, keep: bool) -> None:
        """End a sharded policy's training, on every rank. The one that will `keep` the weights can then save them."""
        if self.sharding:
            self.gathered, self.sharding = snapshot(self, keep=keep), None

    def add_lora(self, rank: int, alpha: int, seed: int, options: LoraOptions = USUAL_LORA) -> None:
        torch.manual_seed(seed)
        with self._adding_adapter(
            None, reads_base=options.dora or options.embeddings or options.targets != "all-linear"
        ):
            self.adapter = adapters.add_lora(self.model, rank, alpha, options)

    def load_adapter(self, folder: Path, *, trainable: bool) -> None:
        self.artifact = replace(find_trained(folder), base=self.source)
        require_base_of_a_branch(self.artifact.folder, self.source)
        with adapters.explaining_failure(self.artifact), self._adding_adapter(self.artifact.folder):
            self.adapter = adapters.load(self, trainable=trainable)

    def set_dropout(self, probability: float) -> None:
        """Give the adapter's inputs a dropout, which acts only within `dropping_out`."""
        self.dropouts = adapters.add_dropout(self.adapter, probability)

    @contextmanager
    def dropping_out(self) -> Iterator[None]:
        for dropout in self.dropouts:
            dropout.train()
        try:
            yield
        finally:
            for dropout in self.dropouts:
                dropout.eval()

    def save(self, stage: Path, method: str) -> None:
        """Hand on the model that `method` has trained, in the folder `stage`."""
        trained = self.artifact.child(method, "adapter" if self.adapter else "full", stage)
        if self.adapter:
            self.save_adapter(trained.folder)
        else:
            saving.save_full(self, trained.folder)
        trained.write(stage)

    def save_adapter(self, folder: Path) -> None:
        saving.save_adapter(self, folder)

    @contextmanager
    def _adding_adapter(self, saved: Path | None, *, reads_base: bool = False) -> Iterator[None]:
        """Gives the adapter that PEFT adds meanwhile the device's fast layers."""
        on_cpu = cpu.adding_adapter(self.model, saved, reads_base=reads_base) if self.has_cpu_layers else nullcontext()
        with on_cpu, quantization.no_needless_import():
            yield
        if self.device.type == "cuda":
            gpu_layers.fuse_lora(self.model)


def load_trained(
    settings: "ModelStageSettings",
    trained: Artifact,
    *,
    trainable: bool = False,
    tuning: Tuning | None = None,
    on_host: bool = False,
) -> Policy:
    """A trained model, on the base that it was trained on. `tuning` may give an adapter a 4-bit one."""
    if trained.tuning != "full":
        policy = load_policy(settings, tuning or trained.tuning, on_host=on_host)
        policy.load_adapter(trained.folder, trainable=trainable)
    else:
        policy = load_policy(settings, "full" if trainable else "lora", on_host=on_host, weights=trained.folder)
        policy.tuning = "full"
    policy.artifact = replace(trained, base=policy.source)
    return policy


def load_policy(
    settings: "ModelStageSettings", tuning: Tuning = "lora", *, on_host: bool = False, weights: Path | None = None
) -> Policy:
    """The base model, in evaluation mode for good: dropout would make training and sampling disagree.

    The folder `weights` takes the place of the base's own. `on_host` leaves them there for `Policy.shard`.
    """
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
    model, dtype = load_model(
        replace(source, folder=weights or source.folder), device, settings.gpu_dtype, tuning, on_host=on_host
    )
    collect_as_usual()
    renderer = load_renderer(source.folder, settings.chat_template_kwargs)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or settings.max_length
    max_length, tokens = min(settings.max_length, context), settings.micro_batch_tokens
    policy = Policy(model, dtype, renderer, source, Artifact(source), max_length, tokens, share, is_capped)
    return replace(policy, tuning=tuning, has_cpu_layers=has_cpu_layers(device, tuning, on_host))
