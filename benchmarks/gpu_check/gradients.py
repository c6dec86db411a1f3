"""The learner's loss, log-probabilities and gradient beside the naive pass's, on each of its paths."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from benchmarks.gpu_check.bench import Bench, release_memory, short_name
from benchmarks.gpu_check.naive import Naive, Pass, flat, limit, relative_error
from benchmarks.gpu_check.table import Row, attempt, within
from workers.methods.grpo import clipped_policy_loss
from workers.methods.sft import cross_entropy
from workers.models.sample import Sample
from workers.training.learner import Learner
from workers.training.method import Loss
from workers.training.ranks import Ranks


@dataclass(frozen=True)
class Work:
    loss: Loss
    temperature: float
    prompts: tuple[int, ...]
    """The length of each."""
    replies: int
    """To each prompt."""
    reply_tokens: tuple[int, int]

    def samples(self) -> list[Sample]:
        draw, samples = random.Random(0), []
        for length in self.prompts:
            prompt = draw.choices(range(1024), k=length)
            for number in range(self.replies):
                tokens = prompt + draw.choices(range(1024), k=draw.randint(*self.reply_tokens))
                weight = 1.0 if self.loss is cross_entropy else (-1) ** number * draw.uniform(0.5, 1.5)
                targets = list(range(length, len(tokens)))
                samples.append(Sample(tokens, targets, [weight] * len(targets)))
        return samples


ROWS = Work(cross_entropy, 1.0, prompts=tuple(range(8, 104, 8)), replies=1, reply_tokens=(60, 140))
# So much is shared that any device takes these as trees.
TREES = Work(clipped_policy_loss, 0.8, prompts=(150, 190), replies=6, reply_tokens=(8, 32))


@dataclass(frozen=True)
class Case:
    work: Work
    checkpointing: bool
    runs_out: bool = False


CASES = {
    "SFT rows": Case(ROWS, checkpointing=False),
    "SFT rows, checkpointing": Case(ROWS, checkpointing=True),
    "GRPO trees": Case(TREES, checkpointing=False),
    "GRPO trees, checkpointing": Case(TREES, checkpointing=True),
    "SFT rows, out of memory": Case(ROWS, checkpointing=False, runs_out=True),
}


def run(bench: Bench) -> Iterator[Row]:
    exact = _naive_passes(bench, torch.float32)
    for dtype in bench.dtypes:
        rounded = _naive_passes(bench, dtype)
        for name, case in CASES.items():
            label = f"{short_name(dtype)} {name}"
            yield from attempt(label, _compare(label, bench, dtype, case, exact[case.work], rounded[case.work]))


def _naive_passes(bench: Bench, dtype: torch.dtype) -> dict[Work, Pass]:
    naive = Naive(bench, dtype, bench.adapter)
    return {work: naive.backward(work.samples(), work.temperature) for work in {case.work for case in CASES.values()}}


def _compare(label: str, bench: Bench, dtype: torch.dtype, case: Case, exact: Pass, rounded: Pass) -> Iterator[Row]:
    work, policy = case.work, bench.policy(dtype)
    learner = Learner(policy, Ranks(), max_grad_norm=1e9, gradient_checkpointing=case.checkpointing)
    # With these, the learner's `logprob_mismatch` is its mean distance from the fp32 pass.
    pairs = zip(work.samples(), exact.logprobs, strict=True)
    samples = [replace(sample, sampled_logprobs=logprobs.tolist()) for sample, logprobs in pairs]
    passes: list[int] = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel()))

    def backward() -> dict[str, float]:
        passes.clear()
        return learner.backward(samples, work.loss, work.temperature)

    if case.runs_out:
        with _gpu_runs_out(policy.model, backward) if bench.device == "cuda" else _second_pass_fails(policy.model):
            figures = backward()
    else:
        figures = backward()
    if work is TREES and sum(passes) >= sum(sample.targets[-1] for sample in samples):
        raise RuntimeError("no prefix was shared, so trees were not checked")

    weights, logprobs = torch.tensor([weight for s in samples for weight in s.weights]), flat(exact.logprobs)
    loss = -(weights * logprobs if work.loss is cross_entropy else weights).mean().item()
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
