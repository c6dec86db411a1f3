"""The peak of the GPU's tensors beside the estimate that `plan` and the stages go by."""

import functools
import json
import random
from collections.abc import Callable, Iterator

import torch

from benchmarks.gpu_check.bench import Bench, release_memory, short_name
from benchmarks.gpu_check.table import Row, attempt
from workers.methods.sft import cross_entropy
from workers.models.memory import USABLE_SHARE, Footprint
from workers.models.sample import Sample
from workers.models.tuning import Tuning
from workers.sampling.sampler import Request
from workers.sampling.transformers_sampler import TransformersSampler
from workers.training.learner import Learner
from workers.training.loss import Term
from workers.training.ranks import Ranks

TOLERANCE = 0.2
_LENGTH, _NEW_TOKENS, _ROWS, _PROMPTS = 256, 16, 128, 16
# A CPU only shows that the case runs.
_LONG = {"cuda": 32768, "cpu": 2560}


def run(bench: Bench) -> Iterator[Row]:
    dtype, long = short_name(bench.dtypes[0]), _LONG[bench.device]
    passes: dict[str, tuple[Tuning, int, int, bool]] = {
        "2,048 tokens a pass": ("lora", 2048, _LENGTH, False),
        "8,192 tokens a pass, checkpointing": ("lora", 8192, _LENGTH, True),
        f"{long:,} tokens in a row, checkpointing": ("lora", long, long, True),
        "full, 2,048 tokens a pass": ("full", 2048, _LENGTH, False),
        "QLoRA, 2,048 tokens a pass": ("qlora", 2048, _LENGTH, False),
    }
    for name, (tuning, tokens, length, checkpointing) in passes.items():
        label, estimate = f"{dtype} {name}", training_estimate(footprint_of(bench, tuning), tokens, checkpointing)
        if why := bench.why_not(tuning):
            yield Row(label, "skipped", note=why)
        else:
            work = functools.partial(_train, bench, tuning, tokens, length, checkpointing)
            yield from attempt(label, _compare(label, bench, work, estimate))
    label, footprint = f"{dtype} sampling {_ROWS} replies", footprint_of(bench, "lora")
    estimate = footprint.weights + footprint.sampling_pass(_ROWS, _LENGTH + _NEW_TOKENS, _PROMPTS * _LENGTH)
    yield from attempt(label, _compare(label, bench, lambda: _sample(bench), estimate))


def footprint_of(bench: Bench, tuning: Tuning) -> Footprint:
    config = json.loads((bench.model / "config.json").read_bytes())
    rank = json.loads((bench.adapter / "adapter_config.json").read_bytes())["r"]
    if not (footprint := Footprint.from_config(config, rank, str(bench.dtypes[0]).removeprefix("torch."), tuning)):
        raise RuntimeError("there is no estimate for this model")
    return footprint


def training_estimate(footprint: Footprint, tokens: int, checkpointing: bool) -> int:
    return footprint.weights + footprint.optimizer + footprint.training_pass(tokens, checkpointing)


def row(label: str, estimate: int, peak: int | None) -> Row:
    beside = f"estimate {estimate / 1e9:.2f} GB"
    if peak is None:
        return Row(label, "skipped", "", beside, "only a GPU keeps the peak of its tensors")
    note = f"{peak / estimate:.2f} of the estimate"
    return Row(label, "ok" if abs(estimate / peak - 1) <= TOLERANCE else "off", f"{peak / 1e9:.2f} GB", beside, note)


def _compare(label: str, bench: Bench, work: Callable[[], None], estimate: int) -> Iterator[Row]:
    if bench.device == "cpu":
        work()
        yield row(label, estimate, None)
        return
    release_memory()
    if estimate > USABLE_SHARE * torch.cuda.mem_get_info()[0]:
        yield Row(label, "skipped", note=f"it would take {estimate / 1e9:.0f} GB")
        return
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    yield row(label, estimate, torch.cuda.max_memory_allocated() - before)


def _train(bench: Bench, tuning: Tuning, tokens: int, length: int, checkpointing: bool) -> None:
    policy = bench.policy(bench.dtypes[0], tuning=tuning, micro_batch_tokens=tokens)
    learner = Learner(policy, Ranks(), gradient_checkpointing=checkpointing)
    targets = list(range(length // 4, length + 1))
    # Only a second pass meets a whole gradient, which is much of full weights' memory.
    rows = _random_rows(tokens // length * (2 if tuning == "full" else 1), length)
    samples = [Sample([*row, 0], targets, [1.0] * len(targets)) for row in rows]
    # AdamW has its moments only after the first step.
    for step in ([Sample([0, 1], [1], [1.0])], samples):
        learner.backward(Term(step, cross_entropy))
        learner.step(1e-6)


def _sample(bench: Bench) -> None:
    prompts = _random_rows(_PROMPTS) * (_ROWS // _PROMPTS)
    requests = [Request(prompt, _NEW_TOKENS, seed) for seed, prompt in enumerate(prompts)]
    TransformersSampler(bench.policy(bench.dtypes[0]), _ROWS).sample(requests, 1.0)


def _random_rows(count: int, length: int = _LENGTH) -> list[list[int]]:
    draw = random.Random(0)
    return [draw.choices(range(1024), k=length) for _ in range(count)]
