"""A model's dtype and memory on a GPU, from its config alone, and the batches that fit in what is left.

`plan` and the stages both go by it, so it imports no torch. All sizes are in bytes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

# The most logits that exist at once in training on a GPU.
GPU_CHUNK_LOGITS = 2**26
# Beyond these, a GPU is busy and a larger batch gains nothing.
MAX_TRAINING_TOKENS, MAX_PREFILL_TOKENS, MAX_SAMPLED_ROWS = 16384, 8192, 512
# A smaller pass leaves a GPU waiting for its launches, which costs more than checkpointing's second forward pass.
_MIN_TRAINING_TOKENS = 1024
# CUDA's context and libraries take this much beside the tensors, and the allocator loses a share to fragments.
CONTEXT_BYTES, USABLE_SHARE = 600_000_000, 0.9
_FP32 = 4
# These architectures' activations or gradients are reported to exceed fp16's range.
_OVERFLOW_FP16 = ("gemma2", "gemma3", "gemma4", "glm4", "qwen3_5", "qwen3_moe")


@dataclass(frozen=True)
class Footprint:
    """The memory of a dense decoder with a gated MLP, such as Llama, with LoRA on all linear layers but the head."""

    layers: int
    hidden: int
    intermediate: int
    query_width: int
    key_width: int
    vocabulary: int
    tied_head: bool
    has_qk_norm: bool
    dtype: str
    """The name of the dtype that it computes in."""
    lora_rank: int
    """0 without an adapter."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any], lora_rank: int = 0, dtype: str = "bfloat16") -> Self | None:
        """From a `config.json`. None for another architecture, such as a mixture of experts."""
        text = config.get("text_config") or config
        names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
        if not all(isinstance(text.get(name), int) for name in names) or any("expert" in n and text[n] for n in text):
            return None
        layers, hidden, intermediate, heads, vocabulary = (text[name] for name in names)
        head = text.get("head_dim") or hidden // heads
        return cls(
            layers=layers,
            hidden=hidden,
            intermediate=intermediate,
            query_width=heads * head,
            key_width=(text.get("num_key_value_heads") or heads) * head,
            vocabulary=vocabulary,
            tied_head=bool(text.get("tie_word_embeddings", config.get("tie_word_embeddings"))),
            has_qk_norm=str(text.get("model_type")).startswith("qwen3"),
            dtype=dtype,
            lora_rank=lora_rank,
        )

    @property
    def itemsize(self) -> int:
        return _FP32 if self.dtype == "float32" else 2

    @property
    def weights(self) -> int:
        """The base model's, and the adapter's in fp32."""
        layer = self.hidden * (2 * self.query_width + 2 * self.key_width + 3 * self.intermediate)
        embeddings = self.vocabulary * self.hidden * (1 if self.tied_head else 2)
        return (self.layers * layer + embeddings) * self.itemsize + self._adapter_parameters * _FP32

    @property
    def optimizer(self) -> int:
        """The adapter's gradient and AdamW's two moments."""
        return 3 * self._adapter_parameters * _FP32

    def training_pass(self, tokens: int, checkpointing: bool) -> int:
        """The peak of one micro-batch, beside `weights` and `optimizer`."""
        # Without the flash kernel, each head has a copy of its keys and values.
        keys = self.key_width if self.dtype == "bfloat16" else self.query_width
        kept = 4 * self.hidden + 2 * (self.query_width + keys) + 4 * self.intermediate + 7 * self.lora_rank
        kept += self.query_width + self.key_width if self.has_qk_norm else 0
        backward = 2 * self.intermediate + 2 * self.hidden
        logits = min(tokens * self.vocabulary, GPU_CHUNK_LOGITS) * 2 * _FP32
        if checkpointing:
            inputs = (self.layers + 3) * self.hidden
            return tokens * inputs * self.itemsize + max(logits, tokens * (kept + backward) * self.itemsize)
        held = tokens * (self.layers * kept + 3 * self.hidden) + self._adapter_parameters
        return held * self.itemsize + max(logits, tokens * backward * self.itemsize)

    def sampling_pass(self, rows: int, length: int, prefill_tokens: int = 0) -> int:
        """The peak of sampling `rows` replies that reach `length` tokens with their prompts, beside `weights`."""
        cache = rows * length * self.layers * 2 * self.key_width * self.itemsize
        sampling = rows * self.vocabulary * (self.itemsize + 4 * _FP32)
        prefill = prefill_tokens * (3 * self.intermediate + 4 * self.hidden) * self.itemsize
        return self._adapter_parameters * self.itemsize + cache + max(sampling, prefill)

    def micro_batch(
        self, room: int, longest: int, tokens: int | None = None, checkpointing: bool | None = None
    ) -> tuple[int, bool]:
        """The tokens of a micro-batch and whether to checkpoint, unless they are given, for a pass of `room` bytes.

        `longest` is the longest sequence, which cannot be split.
        """
        if checkpointing is None:
            checkpointing = self.training_pass(max(longest, tokens or _MIN_TRAINING_TOKENS), False) > room
        sizes = range(MAX_TRAINING_TOKENS, _MIN_TRAINING_TOKENS, -256)
        fitting = (size for size in sizes if self.training_pass(size, checkpointing) <= room)
        return tokens or next(fitting, _MIN_TRAINING_TOKENS), checkpointing

    def sampled_rows(self, room: int, length: int) -> int:
        """How many replies to sample at once in `room` bytes."""
        return next((rows for rows in range(MAX_SAMPLED_ROWS, 1, -1) if self.sampling_pass(rows, length) <= room), 1)

    @property
    def _adapter_parameters(self) -> int:
        widths = 7 * self.hidden + 2 * self.query_width + 2 * self.key_width + 3 * self.intermediate
        return self.layers * widths * self.lora_rank


def available_bytes(card_bytes: float, taken: float) -> int:
    """What one pass may take of a card, or of a stage's share of it, when tensors hold `taken` bytes already."""
    return int((card_bytes - CONTEXT_BYTES - taken) * USABLE_SHARE)


def gpu_dtype_name(model_type: str, asked: str | None, has_bf16: bool) -> str:
    if asked or has_bf16:
        return asked or "bfloat16"
    return "float32" if model_type.startswith(_OVERFLOW_FP16) else "float16"
