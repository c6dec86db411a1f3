"""The peak of the GPU's tensors beside the estimate that `plan` and the stages go by."""

import json
import random
from collections.abc import Callable, Iterator

import torch

from benchmarks.gpu_check.bench import Bench, release_memory, short_name
from benchmarks.gpu_check.table import Row, attempt
from workers.methods.sft import cross_entropy
from workers.models.memory import Footprint
from workers.models.sample import Sample
from workers.sampling.sampler import Request
from workers.sampling.transformers_sampler import TransformersSampler
from workers.training.learner import Learner
from workers.training.ranks import Ranks

TOLERANCE = 0.2
_LENGTH, _NEW_TOKENS, _ROWS, _PROMPTS = 256, 16, 128, 16


def run(bench: Bench) -> Iterator[Row]:
    config = json.loads((bench.model / "config.json").read_bytes())
    rank = json.loads((bench.adapter / "adapter_config.json").read_bytes())["r"]
    if not (footprint := Footprint.from_config(config, rank, str(bench.dtypes[0]).removeprefix("torch."))):
        raise RuntimeError("there is no estimate for this model")
    trained = footprint.weights + footprint.optimizer
    cases: dict[str, tuple[Callable[[], None], int]] = {
        "2,048 tokens a pass": (lambda: _train(bench, 2048, False), trained + footprint.training_pass(2048, False)),
        "8,192 tokens a pass, checkpointing": (
            lambda: _train(bench, 8192, True),
            trained + footprint.training_pass(8192, True),
        ),
        f"sampling {_ROWS} replies": (
            lambda: _sample(bench),
            footprint.weights + footprint.sampling_pass(_ROWS, _LENGTH + _NEW_TOKENS, _PROMPTS * _LENGTH),
        ),
    }
    for name, (work, estimate) in cases.items():
        label = f"{short_name(bench.dtypes[0])} {name}"
        yield from attempt(label, _compare(label, bench, work, estimate))


def _compare(label: str, bench: Bench, work: Callable[[], None], estimate: int) -> Iterator[Row]:
    beside = f"estimate {estimate / 1e9:.2f} GB"
    if bench.device == "cpu":
        work()
        yield Row(label, "skipped", "", beside, "only a GPU keeps the peak of its tensors")
        return
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    peak = torch.cuda.max_memory_allocated() - before
    note = f"{peak / estimate:.2f} of the estimate"
    yield Row(label, "ok" if abs(estimate / peak - 1) <= TOLERANCE else "off", f"{peak / 1e9:.2f} GB", beside, note)


def _train(bench: Bench, tokens: int, checkpointing: bool) -> None:
    policy = bench.policy(bench.dtypes[0], micro_batch_tokens=tokens)
    learner = Learner(policy, Ranks(), gradient_checkpointing=checkpointing)
    targets = list(range(_LENGTH // 4, _LENGTH + 1))
    samples = [Sample([*row, 0], targets, [1.0] * len(targets)) for row in _random_rows(tokens // _LENGTH)]
    # AdamW has its moments only after the first step.
    for step in (samples[:1], samples):
        learner.backward(step, cross_entropy)
        learner.step(1e-6)


def _sample(bench: Bench) -> None:
    prompts = _random_rows(_PROMPTS) * (_ROWS // _PROMPTS)
    requests = [Request(prompt, _NEW_TOKENS, seed) for seed, prompt in enumerate(prompts)]
    TransformersSampler(bench.policy(bench.dtypes[0]), _ROWS).sample(requests, 1.0)


def _random_rows(count: int) -> list[list[int]]:
    draw = random.Random(0)
    return [draw.choices(range(1024), k=_LENGTH) for _ in range(count)]
