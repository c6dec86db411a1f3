"""Gives a model's folder its renderer, without loading the model."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from workers.chat.renderer import Renderer

# The head first. A model that ties it stores the embeddings alone.
_HEAD_NAMES = ("lm_head.weight", "embed_out.weight", "embed_tokens.weight", "wte.weight")
# As a share of its length, a row's distance from the nearest other: 0.01 for <|im_end|> in SmolLM2-135M, which never
# saw that token, and 0.14 in SmolLM2-135M-Instruct.
_UNTRAINED_WITHIN = 0.04


def load_renderer(folder: Path, template_kwargs: Mapping[str, Any] | None) -> Renderer:
    tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
    if (folder / "generation_config.json").is_file():
        generation = GenerationConfig.from_pretrained(folder)
    else:
        generation = GenerationConfig.from_model_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    stop_ids = [generation.eos_token_id] if isinstance(generation.eos_token_id, int) else generation.eos_token_id or []
    return Renderer(tokenizer, template_kwargs, stop_ids, _untrained(folder, sorted(tokenizer.added_tokens_decoder)))


def _untrained(folder: Path, added: list[int]) -> list[int]:
    """Pretraining gives all the tokens that it never sees the same gradient, so their rows in the head end up alike."""
    heads = dict(_head_candidates(folder))
    if not (name := next((name for ending in _HEAD_NAMES for name in heads if name.endswith(ending)), None)):
        return []
    rows = {token: row[0].float() for token in added if len(row := heads[name][token : token + 1])}
    if len(rows) < 2:
        return []
    rows_ah = torch.stack(list(rows.values()))
    nearest_a = torch.cdist(rows_ah, rows_ah).fill_diagonal_(torch.inf).min(1).values
    return [
        token for token, alike in zip(rows, nearest_a <= _UNTRAINED_WITHIN * rows_ah.norm(dim=1), strict=True) if alike
    ]


def _head_candidates(folder: Path) -> Iterator[tuple[str, Any]]:
    """Tensors that are read from disk only as they are sliced."""
    if not (paths := sorted(folder.glob("model*.safetensors"))):
        for path in sorted(folder.glob("pytorch_model*.bin")):
            yield from torch.load(path, map_location="cpu", mmap=True, weights_only=True).items()
    for path in paths:
        file: Any = safe_open(path, "pt")
        yield from ((name, file.get_slice(name)) for name in file.keys() if name.endswith(_HEAD_NAMES))  # noqa: SIM118
