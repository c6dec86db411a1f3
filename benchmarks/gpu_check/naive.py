"""The reference: Transformers and PEFT on one row at a time, with no padding, no cache and none of our code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks.gpu_check.bench import Bench, release_memory
from workers.models.quantization import keep_trainable_layout
from workers.models.sample import Sample
from workers.models.tuning import QUANTIZATION, Tuning

# Ours rounds in other places than the naive pass, but no more often.
MULTIPLE = 3
# For fp32, where the naive pass has no error by definition, and only the order of the sums differs.
FLOOR = 1e-4
# Of a row's summed loss. It keeps fp16's gradients clear of both ends of its range.
_LOSS_SCALE = 16
# Of a longer row, all the layers' attention scores would not fit.
_LONG_ROW = 1024


@dataclass(frozen=True)
class Pass:
    """On the CPU, in fp32."""

    logprobs: list[torch.Tensor]
    """Of each sample's targets."""
    gradient: torch.Tensor
    """Of the mean loss, with the parameters in the order of their names."""


class Naive:
    def __init__(self, bench: Bench, dtype: torch.dtype, tuning: Tuning = "lora", adapter: Path | None = None) -> None:
        release_memory()
        # In fp32 attention is written out, so that the reference rests on no fused kernel.
        kernel = "eager" if dtype == torch.float32 else "sdpa"
        options: dict[str, Any] = {"attn_implementation": kernel, "use_kernels": False}
        if tuning == "qlora":
            four_bits: Any = BitsAndBytesConfig
            options["quantization_config"] = four_bits(**QUANTIZATION, bnb_4bit_compute_dtype=dtype)
        model: Any = AutoModelForCausalLM.from_pretrained(bench.model, dtype=dtype, device_map=bench.device, **options)
        keep_trainable_layout(model)
        if tuning != "full":
            folder = str(adapter or bench.adapter)
            # The adapter computes in `dtype` too.
            model = PeftModel.from_pretrained(
                model, folder, is_trainable=True, autocast_adapter_dtype=False, torch_device=bench.device
            )
        self._model = model.eval()

    def logprobs(self, samples: Sequence[Sample], temperature: float) -> torch.Tensor:
        with torch.no_grad():
            return flat(self._row(sample, temperature) for sample in samples)

    def backward(self, samples: Sequence[Sample], temperature: float) -> Pass:
        """The loss is the weighted cross-entropy."""
        if any(len(sample.tokens) > _LONG_ROW for sample in samples):
            self._model.train().gradient_checkpointing_enable({"use_reentrant": False})  # It has no dropout.
        trained = [weight for _, weight in sorted(self._model.named_parameters()) if weight.requires_grad]
        logprobs, gradient = [], torch.zeros((), device=self._model.device)
        for sample in samples:
            row = self._row(sample, temperature)
            loss = -(row * row.new_tensor(sample.weights)).sum()
            parts = torch.autograd.grad(loss * _LOSS_SCALE, trained)
            gradient = gradient + torch.cat([part.flatten() for part in parts]).float()
            logprobs.append(row.detach().cpu())
        return Pass(logprobs, gradient.cpu() / _LOSS_SCALE / sum(map(len, logprobs)))

    def _row(self, sample: Sample, temperature: float) -> torch.Tensor:
        tokens, targets = (torch.tensor(ids, device=self._model.device) for ids in (sample.tokens, sample.targets))
        logits_tv: torch.Tensor = self._model(input_ids=tokens[None], use_cache=False).logits[0, targets - 1]
        return (logits_tv.float() / temperature).log_softmax(-1).gather(1, tokens[targets, None])[:, 0]


def limit(naive_error: float) -> float:
    """How far ours may be from the fp32 pass, given how far the naive pass is in the same precision."""
    return MULTIPLE * naive_error + FLOOR


def flat(tensors: Iterable[Any]) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten().cpu() for tensor in tensors]).float()


def relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found - exact).norm(dtype=torch.float64) / exact.norm(dtype=torch.float64))
