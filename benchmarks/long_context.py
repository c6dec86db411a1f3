"""Makes a training step on one sequence of 32,768 tokens and on a tenth of it, with miniature models on the CPU.

It prints the peak of the tensors that the step adds, and fails unless that grows no faster than the length.
"""

import argparse
import random
import sys
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from workers.methods.sft import cross_entropy
from workers.models.miniature import build_miniature
from workers.models.policy import load_policy
from workers.models.sample import Sample
from workers.models.settings import ModelStageSettings
from workers.models.tuning import Tuning
from workers.training.learner import Learner
from workers.training.loss import Term
from workers.training.ranks import Ranks

TOLERANCE = 1.1
MODELS: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "qwen3_5": {},
    "gemma3_text": {"sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"]},
}
WORK: list[tuple[str, Tuning]] = [("qwen3", "lora"), ("qwen3", "qlora"), *((name, "full") for name in MODELS)]


class TensorPeak(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """The most bytes that the tensors made within it held at once."""

    held = peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {id(each.untyped_storage()) for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
        result = func(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if id(storage) not in given:
                given.add(id(storage))
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def step_peak(architecture: str, tuning: Tuning, length: int) -> int:
    """In bytes. Every token carries loss."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        build_miniature(architecture, folder, max_position_embeddings=length + 1, **MODELS[architecture])
        settings = ModelStageSettings(model=folder, corpus=folder, output_dir=folder, device="cpu", max_length=length)
        policy = load_policy(settings, tuning)
        if tuning != "full":
            policy.add_lora(16, 32, seed=0)
        learner, tokens = Learner(policy, Ranks(), gradient_checkpointing=True), random.Random(0).randbytes(length + 1)
        sample = Sample(list(tokens), list(range(1, length + 1)), [1.0] * length)
        with TensorPeak() as tensors:  # type: ignore[no-untyped-call]
            learner.backward(Term([sample], cross_entropy))
            learner.step(1e-4)
        peak: int = tensors.peak
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    tokens, worst = parser.parse_args().tokens, 0.0
    rows = [f"| model | tuning | {tokens // 10:,} tokens | {tokens:,} tokens | growth |", "| --- " * 5 + "|"]
    for architecture, tuning in WORK:
        started = time.monotonic()
        short, long = (step_peak(architecture, tuning, length) for length in (tokens // 10, tokens))
        print(f"{architecture}, {tuning}: {time.monotonic() - started:.0f} s", flush=True)
        rows.append(f"| {architecture} | {tuning} | {short / 1e6:.0f} MB | {long / 1e6:.0f} MB | {long / short:.1f}x |")
        worst = max(worst, long / short)
    print(*rows, sep="\n")
    if worst > 10 * TOLERANCE:
        sys.exit(f"Ten times the length took {worst:.1f} times the memory.")


if __name__ == "__main__":
    main()
