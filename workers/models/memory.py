"""A model's dtype and memory on a GPU, from its config alone, and the batches that fit in what is left.

`plan` and the stages both go by it, so it imports no torch. All sizes are in bytes.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from workers.models.tuning import USUAL_LORA, LoraOptions, Tuning

# The most logits that exist at once in training on a GPU.
GPU_CHUNK_LOGITS = 2**26
# Beyond these, a GPU is busy and a larger batch gains nothing.
MAX_TRAINING_TOKENS, MAX_PREFILL_TOKENS, MAX_SAMPLED_ROWS = 16384, 8192, 512
# A smaller pass leaves a GPU waiting for its launches, which costs more than checkpointing's second forward pass.
_MIN_TRAINING_TOKENS = 1024
# CUDA's context and libraries take this much beside the tensors, and the allocator loses a share to fragments.
CONTEXT_BYTES, USABLE_SHARE = 600_000_000, 0.9
_FP32 = 4
# Four bits, and a byte of scale for each 64 weights.
_NF4 = 0.5 + 1 / 64
# These architectures' activations or gradients are reported to exceed fp16's range.
_OVERFLOW_FP16 = ("gemma2", "gemma3", "gemma4", "glm4", "qwen3_5", "qwen3_moe")


@dataclass(frozen=True)
class Footprint:
    """The memory of a dense decoder with a gated MLP, such as Llama."""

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
    tuning: Tuning = "lora"
    shards: int = 1
    """Over how many cards the weights and the optimizer are spread. All sizes are of one."""
    lora: LoraOptions = USUAL_LORA
    lora_dropout: bool = False
    fp32_norms: int = 0
    """How many of a layer's norms are not fused, and so keep their input in fp32."""
    extra_parameters: int = 0
    """Of an average layer, beyond Llama's: Qwen3.5's gates and linear attention."""

    @classmethod
    def from_config(
        cls,
        config: Mapping[str, Any],
        lora_rank: int = 0,
        dtype: str = "bfloat16",
        tuning: Tuning = "lora",
        shards: int = 1,
        lora: LoraOptions = USUAL_LORA,
    ) -> Self | None:
        """From a `config.json`. None for another architecture, such as a mixture of experts."""
        text = config.get("text_config") or config
        names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
        if not all(isinstance(text.get(name), int) for name in names) or any("expert" in n and text[n] for n in text):
            return None
        layers, hidden, intermediate, heads, vocabulary = (text[name] for name in names)
        head, kind = text.get("head_dim") or hidden // heads, str(text.get("model_type"))
        queries, keys = heads * head, (text.get("num_key_value_heads") or heads) * head
        is_gemma, is_hybrid = kind.startswith("gemma"), kind.startswith("qwen3_5")
        return cls(
            layers=layers,
            hidden=hidden,
            intermediate=intermediate,
            query_width=queries,
            key_width=keys,
            vocabulary=vocabulary,
            tied_head=bool(text.get("tie_word_embeddings", config.get("tie_word_embeddings", is_gemma))),
            has_qk_norm=kind.startswith(("qwen3", "gemma3")),
            dtype=dtype,
            lora_rank=0 if tuning == "full" else lora_rank,
            tuning=tuning,
            shards=shards,
            lora=USUAL_LORA if tuning == "full" else lora,
            fp32_norms=4 if is_gemma else 2 * is_hybrid,
            extra_parameters=hidden * _extra_width_of_a_hybrid(text, queries, keys) if is_hybrid else 0,
        )

    @property
    def itemsize(self) -> int:
        return _FP32 if self.dtype == "float32" else 2

    @property
    def parameters(self) -> int:
        """Of the base model."""
        return self.layers * self._layer_parameters + self._embedding_parameters

    @property
    def weights(self) -> int:
        """The base model's and the adapter's."""
        if self.tuning == "full":
            held = self._trained_bytes
        else:
            layers = self.layers * self._layer_parameters * (_NF4 if self.tuning == "qlora" else self.itemsize)
            held = int(layers) + self._embedding_parameters * self.itemsize + self._trained_bytes
        # A sharded pass has the embeddings whole, and two layers.
        ends = self._embedding_parameters * (2 if self.lora.embeddings else 1)
        gathered = (ends + 2 * self._layer_parameters) * self.itemsize if self.shards > 1 else 0
        return held // self.shards + gathered

    @property
    def optimizer(self) -> int:
        """The gradient and AdamW's two moments, and an fp32 copy of weights that are trained in 16 bits."""
        copies = 3 if self.itemsize == _FP32 or self.shards > 1 else 4
        return (copies * self._whole_parameters + 3 * self._adapter_parameters) * _FP32 // self.shards

    @property
    def trained_copy(self) -> int:
        """A second set of the trained weights, for a KL penalty or for a sampler that runs beside training."""
        return self._trained_bytes // self.shards

    def training_pass(self, tokens: int, checkpointing: bool) -> int:
        """The peak of one micro-batch, beside `weights` and `optimizer`."""
        kept, size = self._kept_by_a_layer, self.itemsize
        backward = (2 * self.intermediate + 2 * self.hidden) * size
        logits = min(tokens * self.vocabulary, GPU_CHUNK_LOGITS) * _FP32
        if self._whole_parameters:
            # Each chunk of logits gives a whole gradient of the head, which is added to their sum in fp32.
            head = self.vocabulary * self.hidden
            at_the_head, waiting = max(3 * logits + head * (size + _FP32), 3 * head * _FP32), head * _FP32
        else:
            at_the_head, waiting = 2 * logits, 0
        in_a_layer = waiting * self.tied_head + self._unpacked_weight
        if checkpointing:
            inputs = (self.layers + 3) * self.hidden * size
            return tokens * inputs + max(at_the_head, in_a_layer + tokens * (kept + backward))
        held = tokens * (self.layers * kept + 3 * self.hidden * size) + self._adapter_parameters * size
        return held + max(at_the_head, in_a_layer + tokens * backward)

    def scoring_pass(self, tokens: int) -> int:
        """The peak of a micro-batch without gradients, beside `weights`."""
        logits = min(tokens * self.vocabulary, GPU_CHUNK_LOGITS) * 2 * _FP32
        return max(self._prefill(tokens), tokens * 2 * self.hidden * self.itemsize + logits)

    def sampling_pass(self, rows: int, length: int, prefill_tokens: int = 0) -> int:
        """The peak of sampling `rows` replies that reach `length` tokens with their prompts, beside `weights`."""
        cache = rows * length * self.layers * 2 * self.key_width * self.itemsize
        sampling = rows * self.vocabulary * (self.itemsize + 4 * _FP32)
        return self._adapter_parameters * self.itemsize + cache + max(sampling, self._prefill(prefill_tokens))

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

    def _prefill(self, tokens: int) -> int:
        # PEFT's own layers add the adapter's output in fp32.
        upcast = (4 if self.lora.dora else 2) * self.intermediate * _FP32 if self._upcasts else 0
        return tokens * ((3 * self.intermediate + 4 * self.hidden) * self.itemsize + upcast) + self._unpacked_weight

    @functools.cached_property
    def _kept_by_a_layer(self) -> int:
        """The bytes of activations that a layer keeps for each token, until the backward pass."""
        # Without the flash kernel, each head has a copy of its keys and values.
        keys = self.key_width if self.dtype == "bfloat16" else self.query_width
        normed = self.query_width + self.key_width if self.has_qk_norm else 0
        kept = 2 * self.hidden + 2 * (self.query_width + keys) + 3 * self.intermediate + normed
        in_fp32 = self.fp32_norms * self.hidden + normed if self.fp32_norms else 0
        if self.tuning == "full":
            kept += 2 * self.hidden + self.intermediate
            in_fp32 += in_fp32 or 2 * self.hidden + normed
        elif self._upcasts:  # Each adapter keeps its own input, dropout a mask too, and DoRA the outputs.
            copies = 1 + self.lora_dropout, 2 * self.lora.dora
            in_fp32 += sum(
                copies[0] * inputs + copies[1] * outputs + self.lora_rank for inputs, outputs in self._targets
            )
        else:
            kept += 2 * self.hidden + self.intermediate + len(self._targets) * self.lora_rank
        return kept * self.itemsize + in_fp32 * _FP32

    @property
    def _upcasts(self) -> bool:
        """Whether the adapter runs in PEFT's layers and not in ours."""
        return bool(self.lora_rank) and (self.tuning == "qlora" or self.lora.dora or self.lora_dropout)

    @property
    def _unpacked_weight(self) -> int:
        """QLoRA restores one layer's weight at a time, and DoRA computes with it in fp32."""
        size = self.itemsize * (self.tuning == "qlora") + 3 * _FP32 * self.lora.dora
        return self.hidden * self.intermediate * size

    @functools.cached_property
    def _targets(self) -> list[tuple[int, int]]:
        """The widths of the input and the output of each of a layer's projections that has an adapter."""
        hidden, queries, keys, inner = self.hidden, self.query_width, self.key_width, self.intermediate
        widths = {"q_proj": (hidden, queries), "k_proj": (hidden, keys), "v_proj": (hidden, keys)}
        widths |= {"o_proj": (queries, hidden), "gate_proj": (hidden, inner), "up_proj": (hidden, inner)}
        widths |= {"down_proj": (inner, hidden)}
        # A pattern, or a name that Llama lacks, is taken for all of them.
        named = {name.rpartition(".")[2] for name in self.lora.targets} - {"lm_head", "embed_tokens"}
        is_known = not isinstance(self.lora.targets, str) and named <= widths.keys()
        return [sizes for name, sizes in widths.items() if name in named or not is_known]

    @property
    def _layer_parameters(self) -> int:
        return self.hidden * (2 * self.query_width + 2 * self.key_width + 3 * self.intermediate) + self.extra_parameters

    @property
    def _embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied_head else 2)

    @functools.cached_property
    def _adapter_parameters(self) -> int:
        """How many weights the adapter has. They are held in fp32."""
        rank, has_magnitudes = self.lora_rank, self.lora.dora
        return self.layers * sum(
            (inputs + outputs) * rank + outputs * has_magnitudes for inputs, outputs in self._targets
        )

    @property
    def _whole_parameters(self) -> int:
        """Of the layers that are trained whole."""
        return self.parameters if self.tuning == "full" else self._embedding_parameters * self.lora.embeddings

    @property
    def _trained_bytes(self) -> int:
        return self._whole_parameters * (_FP32 if self.shards > 1 else self.itemsize) + self._adapter_parameters * _FP32


def lora_options_of(adapter_config: Mapping[str, Any]) -> LoraOptions:
    """From PEFT's config."""
    targets = adapter_config.get("target_modules") or USUAL_LORA.targets
    return LoraOptions(
        targets=tuple(sorted(map(str, targets))) if isinstance(targets, list | set | tuple) else str(targets),
        rslora=bool(adapter_config.get("use_rslora")),
        dora=bool(adapter_config.get("use_dora")),
        embeddings=any(name in str(adapter_config.get("modules_to_save")) for name in ("embed_tokens", "lm_head")),
    )


def _extra_width_of_a_hybrid(text: Mapping[str, Any], queries: int, keys: int) -> int:
    """In Qwen3.5, one layer in four has attention with a gate, and the others have linear attention in its place."""
    linear_keys = text.get("linear_num_key_heads", 16) * text.get("linear_key_head_dim", 128)
    linear_values = text.get("linear_num_value_heads", 32) * text.get("linear_value_head_dim", 128)
    extra = {"full_attention": queries, "linear_attention": 2 * linear_keys + 3 * linear_values - 2 * (queries + keys)}
    kinds = text.get("layer_types") or ["linear_attention"] * 3 + ["full_attention"]
    return int(sum(extra.get(kind, 0) for kind in kinds) / len(kinds))


def available_bytes(card_bytes: float, taken: float) -> int:
    """What one pass may take of a card, or of a stage's share of it, when tensors hold `taken` bytes already."""
    return int((card_bytes - CONTEXT_BYTES - taken) * USABLE_SHARE)


def fits_without_estimate(parameters: int, dtype: str, tuning: Tuning, card_bytes: float) -> bool:
    """For an architecture with no `Footprint`: whether what training holds leaves a quarter of the card for a pass."""
    size = _FP32 if dtype == "float32" else 2
    return parameters * (size + 4 * _FP32 * (tuning == "full")) <= 0.75 * card_bytes


def gpu_dtype_name(model_type: str, asked: str | None, has_bf16: bool) -> str:
    if asked or has_bf16:
        return asked or "bfloat16"
    return "float32" if model_type.startswith(_OVERFLOW_FP16) else "float16"
