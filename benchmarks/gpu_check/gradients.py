"""The learner's loss, log-probabilities and gradient beside the naive pass's, on each of its paths."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from benchmarks.gpu_check.bench import Bench, release_memory, short_name
from benchmarks.gpu_check.naive import Naive, Pass, flat, limit, relative_error
from benchmarks.gpu_check.table import Row, attempt, within
from benchmarks.gpu_check.works import LONG, PAIRS, ROWS, SEQUENCES, TREES, Work
from workers.models.tuning import Tuning
from workers.training.learner import Learner
from workers.training.ranks import Ranks


@dataclass(frozen=True)
class Case:
    work: Work
    checkpointing: bool
    runs_out: bool = False
    tuning: Tuning = "lora"
    every_size: bool = False


CASES = {
    "SFT rows": Case(ROWS, checkpointing=False, every_size=True),
    "SFT rows, checkpointing": Case(ROWS, checkpointing=True, every_size=True),
    "SFT rows, out of memory": Case(ROWS, checkpointing=False, runs_out=True, every_size=True),
    "GRPO trees": Case(TREES, checkpointing=False, every_size=True),
    "GRPO trees, checkpointing": Case(TREES, checkpointing=True, every_size=True),
    "GSPO trees": Case(SEQUENCES, checkpointing=False),
    "DPO trees": Case(PAIRS, checkpointing=False),
    "SFT, 2,560 tokens in a row": Case(LONG, checkpointing=True),
    "full SFT rows": Case(ROWS, checkpointing=False, tuning="full"),
    "full GRPO trees, checkpointing": Case(TREES, checkpointing=True, tuning="full"),
    "QLoRA SFT rows, checkpointing": Case(ROWS, checkpointing=True, tuning="qlora"),
}


def run(bench: Bench) -> Iterator[Row]:
    cases = {name: case for name, case in CASES.items() if case.every_size or bench.every_dtype}
    for work, tuning in dict.fromkeys((case.work, case.tuning) for case in cases.values()):
        alike = {name: case for name, case in cases.items() if (case.work, case.tuning) == (work, tuning)}
        if why := bench.why_not(tuning):
            yield from (Row(name, "skipped", note=why) for name in alike)
        else:
            yield from attempt(next(iter(alike)), _compare_all(bench, work, tuning, alike))


def _compare_all(bench: Bench, work: Work, tuning: Tuning, cases: dict[str, Case]) -> Iterator[Row]:
    def naive_pass(dtype: torch.dtype) -> Pass:
        return Naive(bench, dtype, tuning).backward(work.samples(), work.temperature)

    exact = naive_pass(torch.float32)
    for dtype in bench.dtypes:
        rounded = exact if dtype == torch.float32 else naive_pass(dtype)
        for name, case in cases.items():
            label = f"{short_name(dtype)} {name}"
            yield from attempt(label, _compare(label, bench, dtype, case, exact, rounded))


def _compare(label: str, bench: Bench, dtype: torch.dtype, case: Case, exact: Pass, rounded: Pass) -> Iterator[Row]:
    work, policy = case.work, bench.policy(dtype, tuning=case.tuning)
    learner = Learner(policy, Ranks(), max_grad_norm=1e9, gradient_checkpointing=case.checkpointing)
    # With these, the learner's `logprob_mismatch` is its mean distance from the fp32 pass.
    pairs = zip(work.samples(), exact.logprobs, strict=True)
    samples = [replace(sample, sampled_logprobs=logprobs.tolist()) for sample, logprobs in pairs]
    passes: list[int] = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel()))

    def backward() -> dict[str, float]:
        passes.clear()
        return learner.backward(work.term(samples))

    if case.runs_out:
        with _gpu_runs_out(policy.model, backward) if bench.device == "cuda" else _second_pass_fails(policy.model):
            figures = backward()
    else:
        figures = backward()
    if work.replies > 1 and sum(passes) >= sum(sample.targets[-1] for sample in samples):
        raise RuntimeError("no prefix was shared, so trees were not checked")

    weights, logprobs = torch.tensor([weight for s in samples for weight in s.weights]), flat(exact.logprobs)
    loss = work.value(samples)
    errors = (flat(rounded.logprobs) - logprobs).abs()
    gradient = flat(parameter.grad for _, parameter in sorted(learner.parameters.items()))
    # The error of the naive loss itself is one draw, which may be near zero. Its tokens' errors bound it.
    yield within(f"{label}: loss", abs(figures["loss"] - loss), limit((weights.abs() * errors).mean().item()))
    yield within(f"{label}: log-probabilities", figures["logprob_mismatch"], limit(errors.mean().item()))
    error, naive_error = (relative_error(found, exact.gradient) for found in (gradient, rounded.gradient))
    yield within(f"{label}: gradient", error, limit(naive_error))


@contextmanager
def _gpu_runs_out(model: Any, backward: Callable[[], Any]) -> Iterator[None]:
    """Leaves the process only part of the memory that `backward` takes."""
    torch.cuda.reset_peak_memory_stats()
    backward()
    model.zero_grad()
    release_memory()
    needed = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    allowed = torch.cuda.memory_allocated() + 0.7 * needed
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    if torch.cuda.max_memory_allocated() > allowed:
        raise RuntimeError("the limit on memory did not hold, so the back-off was not checked")


@contextmanager
def _second_pass_fails(model: Any) -> Iterator[None]:
    """A CPU has no such limit. The error comes when part of the gradient is there, which must not count twice."""
    passes = 0

    def count(*_: Any) -> None:
        nonlocal passes
        if (passes := passes + 1) == 2:
            raise torch.OutOfMemoryError("raised by the check")

    with model.get_input_embeddings().register_forward_pre_hook(count):
        yield
    if passes < 2:
        raise RuntimeError("there was no second pass, so the back-off was not checked")
