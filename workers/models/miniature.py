"""Tiny random-weight models of real architectures, saved as the real checkpoints are."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_QWEN3_5_TEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN3_5_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}


def build_miniature(architecture: str, folder: Path, **changes: Any) -> None:
    """Save a model whose `model_type` is `architecture`, with a tokenizer. `changes` go into its config."""
    tokenizer = _byte_tokenizer()
    text = _SIZES | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    text |= {"bos_token_id": None, "pad_token_id": None} | changes
    torch.manual_seed(0)
    if architecture == "qwen3_5":
        # A quarter of a head is rotated, in pairs, which these sections divide among them.
        sections = [text["head_dim"] // 16] * 2 + [0]
        text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}}
        # The released checkpoints are multimodal, and training takes the language model out of them.
        config = AutoConfig.for_model(
            architecture, text_config=text | _QWEN3_5_TEXT, vision_config=_QWEN3_5_VISION, tie_word_embeddings=True
        )
        builder: Any = AutoModelForImageTextToText
    else:
        config, builder = AutoConfig.for_model(architecture, **text), AutoModelForCausalLM
    builder.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _byte_tokenizer() -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    wrapper: Any = PreTrainedTokenizerFast
    return wrapper(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=_CHAT_TEMPLATE
    )
