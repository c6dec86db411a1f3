"""Policies that never read the prompt. A model that does not beat them has learned nothing about the task."""

import random
from collections import Counter
from collections.abc import Sequence

from workers.data.problem import Problem
from workers.models.renderer import Renderer
from workers.sampling.sampler import Completion, Request


class CannedSampler:
    """Gives one of its replies, each as likely as the next."""

    def __init__(self, replies: Sequence[str], renderer: Renderer) -> None:
        self._replies, self._renderer = replies, renderer

    def sample(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        completions = []
        for request in requests:
            reply = random.Random(request.seed).choice(self._replies)
            tokens = [*self._renderer.tokenizer.encode(reply, add_special_tokens=False), self._renderer.end_id]
            completions.append(Completion(tokens, [0.0] * len(tokens), "stop"))
        return completions


def trivial_policies(training: Sequence[Problem], renderer: Renderer) -> dict[str, CannedSampler]:
    """The commonest training answer, and a random one. Each is worded as a demonstration, so its form is right."""
    counts: Counter[str] = Counter()
    wording: dict[str, str] = {}
    for problem in training:
        shown = next((turn["content"] for turn in problem.demonstration if turn["role"] == "assistant"), None)
        if answer := problem.answer or shown:
            counts[answer] += 1
            wording.setdefault(answer, shown or answer)
    if not counts:
        return {}
    return {
        "majority": CannedSampler([wording[counts.most_common(1)[0][0]]], renderer),
        "random": CannedSampler(list(wording.values()), renderer),
    }
