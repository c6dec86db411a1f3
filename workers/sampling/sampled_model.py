"""What decides which engines can sample a model. `plan` asks too, so this imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from workers.models.tuning import Tuning

# By their keys in PEFT's config.
_BEYOND_VLLM = {
    "use_dora": "DoRA",
    "modules_to_save": "an adapter with trained embeddings or other whole layers",
    "trainable_token_indices": "an adapter with trained embeddings",
    "lora_bias": "an adapter with a bias",
}
_ENDS = ("lm_head", "embed_tokens")


@dataclass(frozen=True)
class SampledModel:
    tuning: Tuning = "lora"
    adapter: Mapping[str, Any] = field(default_factory=dict)
    """PEFT's config, or as much of it as is known."""
    weights_share: float = 0.0
    """The part of the GPU's memory that an engine's copy of the weights would take."""
    training_share: float = 0.0
    """The part that the stage needs to train on one sequence at a time."""

    @property
    def why_own_engine(self) -> str | None:
        """Why an engine that serves the base model to others too will not do."""
        if self.tuning == "full":
            return "full weights need an engine of the stage's own"
        return "QLoRA's 4-bit base needs an engine of the stage's own" if self.tuning == "qlora" else None

    @property
    def why_unservable(self) -> str | None:
        if (kind := self.adapter.get("peft_type") or "LORA") != "LORA":
            return f"vLLM cannot serve an adapter of the kind {getattr(kind, 'value', kind)}"
        if lacking := next((what for key, what in _BEYOND_VLLM.items() if self.adapter.get(key)), None):
            return f"vLLM cannot serve {lacking}"
        if end := next((name for name in _ENDS if name in str(self.adapter.get("target_modules"))), None):
            return f"vLLM does not serve an adapter on {end} for every model"
        return None


PLAIN = SampledModel()
"""A base model or a usual LoRA, of no known size."""
