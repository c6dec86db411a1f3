"""What a stage's engine adds to each of vLLM's workers, through `worker_extension_cls`."""

from collections.abc import Iterable
from typing import Any

import torch


class WeightReceiver:
    def receive_weights(self: Any, path: str) -> list[str]:
        """Replace the model's weights by those in a file. Returns the names of the model's that got none."""
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

        model, weights = self.get_model(), torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        load, loaded = model.load_weights, set[str]()

        def load_and_note(given: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
            loaded.update(load(given) or ())
            return loaded

        model.load_weights = load_and_note  # `reload_weights` only logs what it has missed.
        try:
            self.reload_weights(weights_iterator=weights.items())
        finally:
            del model.load_weights
        for layer in model.modules():
            # On a CPU a tied head computes with a packed copy of the embeddings, which the reload leaves as it was.
            if isinstance(layer, ParallelLMHead) and isinstance(layer.quant_method, UnquantizedEmbeddingMethod):
                layer.quant_method.process_weights_after_loading(layer)
        if self.model_config.quantization:  # It has scales that are in no checkpoint.
            return []
        return sorted({name.replace(".base_layer.", ".") for name, _ in model.named_parameters()} - loaded)
