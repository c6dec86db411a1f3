"""Measures a policy by its loss on demonstrations, for data with no answers."""

import math
from collections.abc import Sequence
from typing import Any

from workers.data.problem import Problem
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy
from workers.stage.errors import StageError


def demonstration_losses(problems: Sequence[Problem], policy: Policy) -> list[dict[str, Any]]:
    """For each problem, the mean loss over the tokens of its replies. None for one that is too long or has none."""
    rendered = [policy.renderer.supervised_samples(problem.messages, problem.demonstration) for problem in problems]
    too_long = [any(len(sample.tokens) > policy.max_length for sample in samples) for samples in rendered]
    kept = [[] if long else samples for samples, long in zip(rendered, too_long, strict=True)]
    scored = [sample for samples in kept for sample in samples]
    logprobs = logprobs_by_sample(policy, scored)
    summed = {id(sample): -own.sum().item() for sample, own in zip(scored, logprobs, strict=True)}
    if not all(map(math.isfinite, summed.values())):
        raise StageError("non-finite loss on held-out data. If the model was trained, lower the learning rate.")
    rows = []
    for problem, samples, long in zip(problems, kept, too_long, strict=True):
        tokens = sum(len(sample.targets) for sample in samples)
        loss = sum(summed[id(sample)] for sample in samples) / tokens if tokens else None
        rows.append({"id": problem.id, "loss": loss, "tokens": tokens, "too_long": long})
    return rows
