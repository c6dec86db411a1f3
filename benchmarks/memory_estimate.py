"""Sets the estimate of GPU memory beside the peak of the tensors on the tests' simulated GPU. It needs no GPU.

The models have the real shapes. Memory does not depend on the numbers, so matrix products and attention are skipped.
"""

import argparse
import gc
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.trainer_inputs import SIZES, build_random
from tests.workers.simulated_gpu import simulated_gpu
from workers.methods.sft import cross_entropy
from workers.models.memory import Footprint
from workers.models.policy import load_policy
from workers.models.sample import Sample
from workers.models.settings import ModelStageSettings
from workers.models.tuning import USUAL_LORA, LoraOptions, Tuning
from workers.sampling.sampler import Request
from workers.sampling.transformers_sampler import TransformersSampler
from workers.training.learner import Learner
from workers.training.loss import Term
from workers.training.ranks import Ranks

TOLERANCE = 0.2
LENGTH, TRAINED_ROWS, SAMPLED_ROWS, PROMPTS, RANK = 512, 2, 64, 2, 16
# Each is a tuning, the adapter's options and its dropout.
VARIANTS: dict[str, tuple[Tuning, LoraOptions, float]] = {
    "lora": ("lora", USUAL_LORA, 0.0),
    "full": ("full", USUAL_LORA, 0.0),
    "qlora": ("qlora", USUAL_LORA, 0.0),
    "dora": ("lora", LoraOptions(dora=True), 0.0),
    "dropout": ("lora", USUAL_LORA, 0.1),
    "embeddings": ("lora", LoraOptions(embeddings=True), 0.0),
    "two-targets": ("lora", LoraOptions(("q_proj", "v_proj")), 0.0),
}


class WithoutProducts(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in ("mm", "addmm"):
            return args[-1].new_zeros(len(args[-2]), args[-1].shape[1])
        if name == "_scaled_dot_product_flash_attention_for_cpu":  # Its outputs, laid out as the kernel's are.
            return torch.zeros_like(args[0]), args[0].new_zeros(args[0].shape[:3], dtype=torch.float32)
        if name == "_scaled_dot_product_flash_attention_for_cpu_backward":
            return tuple(map(torch.zeros_like, args[1:4]))
        if name in ("normal_", "uniform_"):
            return args[0].zero_()
        return args[0] if name == "addmm_" else func(*args, **kwargs or {})


def measure(
    folder: Path, variant: str, length: int, rows: int, *, samples_too: bool
) -> dict[str, tuple[int, int, int]]:
    """For each kind of work: what is held between passes, the estimate of the peak, and the peak."""
    tuning, options, dropout = VARIANTS[variant]
    with simulated_gpu(capacity=10**12) as gpu:
        settings = ModelStageSettings(model=folder, corpus=folder, output_dir=folder, micro_batch_tokens=rows * length)
        policy = load_policy(settings, tuning)
        if tuning != "full":
            policy.add_lora(RANK, 2 * RANK, 0, options)
        if dropout:
            policy.set_dropout(dropout)
        whole = Footprint.from_config(policy.model.config.to_dict(), RANK, "bfloat16", tuning, lora=options)
        assert whole is not None
        footprint, found = replace(whole, lora_dropout=bool(dropout)), {}
        if samples_too:
            gpu.reset_peak()
            requests = [Request([row % PROMPTS] * length, 2, row) for row in range(SAMPLED_ROWS)]
            TransformersSampler(policy, SAMPLED_ROWS).sample(requests, 1.0)
            sampling = footprint.sampling_pass(SAMPLED_ROWS, length + 2, PROMPTS * length)
            found["sampling"] = footprint.weights, footprint.weights + sampling, gpu.peak
        held, targets = footprint.weights + footprint.optimizer, list(range(1, length + 1))
        # Only a second pass meets the whole gradient, which counts if whole layers are trained.
        passes = 2 if tuning == "full" or options.embeddings else 1
        samples = [Sample([row] * (length + 1), targets, [1.0] * length) for row in range(passes * rows)]
        for name, checkpointing in (("training", False), ("checkpointed", True))[length > LENGTH :]:
            learner = Learner(policy, Ranks(), gradient_checkpointing=checkpointing)
            learner.backward(Term([Sample([0, 1], [1], [1.0])], cross_entropy))
            learner.step(1e-4)  # AdamW's moments exist from here on.
            gpu.reset_peak()
            learner.backward(Term(samples, cross_entropy))
            found[name] = held, held + footprint.training_pass(rows * length, checkpointing), gpu.peak
            del learner
            gc.collect()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["0.5b", "1.5b", "3b"])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["lora"], help="full takes 18 B a parameter")
    parser.add_argument("--length", type=int, default=LENGTH, help="above the default, one row with checkpointing")
    options, worst = parser.parse_args(), 0.0
    rows = TRAINED_ROWS if options.length <= LENGTH else 1
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as folder, WithoutProducts():  # type: ignore[no-untyped-call]
            build_random(size, "cpu", Path(folder))
            for variant in options.variants:
                samples_too = options.length <= LENGTH and variant != "dropout"
                found = measure(Path(folder), variant, options.length, rows, samples_too=samples_too)
                for work, (held, estimate, peak) in found.items():
                    worst = max(worst, abs(estimate / peak - 1))
                    sizes = f"estimate {estimate / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB"
                    ratios = f"{estimate / peak:.2f}; of the pass alone {(estimate - held) / (peak - held):.2f}"
                    print(f"{size} {variant} {work}: {sizes} ({ratios})", flush=True)
                gc.collect()
    if worst > TOLERANCE:
        sys.exit(f"An estimate is {worst:.0%} off.")


if __name__ == "__main__":
    main()
