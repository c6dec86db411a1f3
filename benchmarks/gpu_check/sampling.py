"""The log-probabilities that the sampler reports, beside the naive pass's on the tokens that it drew."""

import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.gpu_check.bench import Bench, short_name
from benchmarks.gpu_check.naive import Naive, limit
from benchmarks.gpu_check.table import Row, attempt, within
from workers.methods.sft import cross_entropy
from workers.models.sample import Sample
from workers.sampling.sampler import Request
from workers.sampling.transformers_sampler import TransformersSampler
from workers.training.learner import Learner
from workers.training.loss import Term
from workers.training.ranks import Ranks

TEMPERATURE = 0.8


def run(bench: Bench) -> Iterator[Row]:
    for dtype in bench.dtypes:
        yield from attempt(short_name(dtype), _compare(bench, dtype))


def _compare(bench: Bench, dtype: torch.dtype) -> Iterator[Row]:
    updated = bench.folder / "updated-adapter"
    drawn = {
        "after an update": (_draw_after_update(bench, dtype, updated), TEMPERATURE),
        "frozen adapter, greedy": (_draw_greedily(bench, dtype, updated), 1.0),
    }

    def naive_logprobs(precision: torch.dtype) -> list[torch.Tensor]:
        naive = Naive(bench, precision, adapter=updated)
        return [naive.logprobs(samples, temperature) for samples, temperature in drawn.values()]

    for name, exact, rounded in zip(drawn, naive_logprobs(torch.float32), naive_logprobs(dtype), strict=True):
        ours = torch.tensor([logprob for sample in drawn[name][0] for logprob in sample.sampled_logprobs])
        # The mean shows a small error in every token, and the largest a gross one in a few.
        for measure, reduce in (("mean", torch.mean), ("largest", torch.max)):
            error, naive_error = (reduce((found - exact).abs()).item() for found in (ours, rounded))
            yield within(f"{short_name(dtype)} {name}: {measure}", error, limit(naive_error))


def _draw_after_update(bench: Bench, dtype: torch.dtype, updated: Path) -> list[Sample]:
    """One sampler draws before and after, so whatever it keeps of the old weights shows."""
    policy = bench.policy(dtype)
    sampler, learner = TransformersSampler(policy), Learner(policy, Ranks())
    learner.backward(
        Term(_draw(sampler, [replace(request, max_tokens=4) for request in _requests()], 1.0), cross_entropy)
    )
    learner.step(2e-3)
    policy.save_adapter(updated)
    return _draw(sampler, _requests(), TEMPERATURE)


def _draw_greedily(bench: Bench, dtype: torch.dtype, adapter: Path) -> list[Sample]:
    return _draw(TransformersSampler(bench.policy(dtype, adapter, trainable=False)), _requests(replies=1), 0.0)


def _requests(replies: int = 3) -> list[Request]:
    """Prompts that need padding, some with a shared start, and replies that end at different steps."""
    draw = random.Random(0)
    start = draw.choices(range(1024), k=120)
    prompts = [draw.choices(range(1024), k=length) for length in (5, 17, 64, 131)]
    prompts += [start + draw.choices(range(1024), k=length) for length in (3, 20)]
    return [Request(prompt, draw.randint(24, 72), draw.getrandbits(63)) for prompt in prompts for _ in range(replies)]


def _draw(sampler: TransformersSampler, requests: list[Request], temperature: float) -> list[Sample]:
    samples = []
    for request, reply in zip(requests, sampler.sample(requests, temperature), strict=True):
        tokens = request.prompt + reply.tokens
        targets = list(range(len(request.prompt), len(tokens)))
        samples.append(Sample(tokens, targets, [1.0] * len(targets), reply.logprobs))
    return samples
