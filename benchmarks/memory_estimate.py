"""Sets the estimate of GPU memory beside the peak of the tensors on the tests' simulated GPU. It needs no GPU.

The models have the real shapes. Memory does not depend on the numbers, so matrix products are skipped.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.our_loop import default_policy
from benchmarks.trainer_inputs import SIZES, build_random
from tests.workers.simulated_gpu import simulated_gpu
from workers.methods.sft import cross_entropy
from workers.models.sample import Sample
from workers.sampling.sampler import Request
from workers.sampling.transformers_sampler import TransformersSampler
from workers.training.learner import Learner
from workers.training.ranks import Ranks

TOLERANCE = 0.2
LENGTH, TRAINED_ROWS, SAMPLED_ROWS, PROMPTS = 512, 2, 64, 2


class WithoutProducts(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in ("mm", "addmm"):
            return args[-1].new_zeros(len(args[-2]), args[-1].shape[1])
        if name in ("normal_", "uniform_"):
            return args[0].zero_()
        return args[0] if name == "addmm_" else func(*args, **kwargs or {})


def measure(folder: Path) -> dict[str, tuple[int, int, int]]:
    """For each kind of work: what is held between passes, the estimate of the peak, and the peak."""
    with simulated_gpu(capacity=80 * 10**9) as gpu:
        policy = default_policy(folder, "cuda")
        policy.add_lora(rank=16, alpha=32, seed=0)
        footprint = policy.footprint
        assert footprint is not None
        gpu.reset_peak()
        requests = [Request([row % PROMPTS] * LENGTH, 2, row) for row in range(SAMPLED_ROWS)]
        TransformersSampler(policy).sample(requests, 1.0)
        sampling = footprint.sampling_pass(SAMPLED_ROWS, LENGTH + 2, PROMPTS * LENGTH)
        found = {"sampling": (footprint.weights, footprint.weights + sampling, gpu.peak)}
        held, targets = footprint.weights + footprint.optimizer, list(range(1, LENGTH + 1))
        samples = [Sample([row] * (LENGTH + 1), targets, [1.0] * LENGTH) for row in range(TRAINED_ROWS)]
        for name, checkpointing in (("training", False), ("checkpointed", True)):
            learner = Learner(policy, Ranks(), gradient_checkpointing=checkpointing)
            learner.backward([Sample([0, 1], [1], [1.0])], cross_entropy)
            learner.step(1e-4)  # AdamW's moments exist from here on.
            gpu.reset_peak()
            learner.backward(samples, cross_entropy)
            found[name] = held, held + footprint.training_pass(TRAINED_ROWS * LENGTH, checkpointing), gpu.peak
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["0.5b", "1.5b", "3b"])
    worst = 0.0
    for size in parser.parse_args().sizes:
        with tempfile.TemporaryDirectory() as folder, WithoutProducts():  # type: ignore[no-untyped-call]
            build_random(size, "cpu", Path(folder))
            for work, (held, estimate, peak) in measure(Path(folder)).items():
                worst = max(worst, abs(estimate / peak - 1))
                ratios = f"{estimate / peak:.2f}; of the pass alone {(estimate - held) / (peak - held):.2f}"
                print(f"{size} {work}: estimate {estimate / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB ({ratios})")
    if worst > TOLERANCE:
        sys.exit(f"An estimate is {worst:.0%} off.")


if __name__ == "__main__":
    main()
