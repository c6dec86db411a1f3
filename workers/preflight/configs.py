"""A model's `config.json` before the model is fetched, with no request to the Hub."""

import json
from pathlib import Path

from workers.stage.files import JsonObject

_FIELDS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings"),
)
# The models in conf/model/.
SHIPPED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 30, 576, 1536, 9, 3, 64, 49152, True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ("llama", 32, 960, 2560, 15, 5, 64, 49152, True),
    "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", 24, 896, 4864, 14, 2, 64, 151936, True),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 28, 1536, 8960, 12, 2, 128, 151936, True),
    "Qwen/Qwen2.5-3B-Instruct": ("qwen2", 36, 2048, 11008, 16, 2, 128, 151936, True),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, False),
    "Qwen/Qwen3-0.6B": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True),
    "Qwen/Qwen3-4B": ("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, True),
    "Qwen/Qwen3-8B": ("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, False),
    "Qwen/Qwen3.5-2B": ("qwen3_5_text", 24, 2048, 6144, 8, 2, 256, 248320, True),
    "Qwen/Qwen3.5-9B": ("qwen3_5_text", 32, 4096, 12288, 16, 4, 256, 248320, False),
    "google/gemma-3-1b-it": ("gemma3_text", 26, 1152, 6912, 4, 1, 256, 262144, True),
    "meta-llama/Llama-3.1-8B-Instruct": ("llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
}
_FURTHER = {"Qwen/Qwen3.5-2B": {"linear_num_value_heads": 16}}


def find_config(model: str, revision: str | None = None) -> JsonObject | None:
    """`model` is a model's or an adapter's folder, the folder of a finished `fetch`, or a Hub id."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if config := _read_mapping(folder / "config.json") or _read_mapping(folder / "model/config.json"):
            return config
        for adapter in (folder / "adapter", folder):
            recorded = (_read_mapping(adapter / "adapter_config.json") or {}).get("base_model_name_or_path")
            if isinstance(recorded, str) and not Path(recorded).is_dir():
                return _of_hub_id(recorded, None)
        fetched = _read_mapping(folder / "result.json") or {}
        return _of_hub_id(fetched["model"], fetched["revision"]) if fetched.get("source") == "hub" else None
    return _of_hub_id(model, revision)


def _read_mapping(path: Path) -> JsonObject | None:
    """None for a file that is missing or damaged, which the stage itself will explain."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return found if isinstance(found, dict) else None


def _of_hub_id(model: str, revision: str | None) -> JsonObject | None:
    if model in SHIPPED:
        return dict(zip(_FIELDS, SHIPPED[model], strict=True)) | _FURTHER.get(model, {})
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, "config.json", revision=revision)
    except (OSError, ValueError):  # Not an id.
        return None
    return _read_mapping(Path(cached)) if isinstance(cached, str) else None
