"""Naive baselines: policies that never read the prompt. A model must beat them to have learned anything."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from workers.chat.renderer import Renderer
from workers.data.problem import Problem
from workers.envs.env import Env, Script, ScriptedEnv
from workers.sampling.sampler import Completion, Request


class CannedSampler:
    """Gives one of its replies, each as likely as the next."""

    def __init__(self, replies: Sequence[str], renderer: Renderer) -> None:
        self._replies, self._renderer = replies, renderer

    def sample(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        completions = []
        for request in requests:
            reply = random.Random(request.seed).choice(self._replies)
            tokens = self._tokens(reply)
            if "</think>" not in reply and self._renderer.reply(tokens, request.prompt) != self._renderer.reply(tokens):
                tokens = self._tokens("</think>" + reply)  # The prompt opened the thinking.
            completions.append(Completion(tokens, [0.0] * len(tokens), "stop"))
        return completions

    def _tokens(self, reply: str) -> list[int]:
        return [*self._renderer.tokenizer.encode(reply, add_special_tokens=False), self._renderer.end_id]


@dataclass(frozen=True)
class ScriptedPolicy:
    """Follows one of its scripts, each as likely as the next."""

    choices: Sequence[Script]

    def actions(self, seed: str) -> Script:
        return random.Random(seed).choice(self.choices)


Baseline = CannedSampler | ScriptedPolicy


def naive_baselines(training: Sequence[Problem], env: Env, renderer: Renderer) -> dict[str, Baseline]:
    canned = _canned_replies(training)
    if isinstance(env, ScriptedEnv):
        return {name: ScriptedPolicy(choices) for name, choices in env.baselines(canned).items()}
    return {name: CannedSampler(replies, renderer) for name, replies in canned.items()}


def _canned_replies(training: Sequence[Problem]) -> dict[str, list[str]]:
    """The commonest training answer, and a random one. Each is worded as a demonstration, so its form is right."""
    counts: Counter[str] = Counter()
    replies: dict[str, str] = {}
    for problem in training:
        shown = next((turn["content"] for turn in problem.demonstration if turn["role"] == "assistant"), None)
        if answer := problem.answer or shown:
            counts[answer] += 1
            replies.setdefault(answer, shown or answer)
    if not counts:
        return {}
    return {"majority": [replies[counts.most_common(1)[0][0]]], "random": list(replies.values())}
