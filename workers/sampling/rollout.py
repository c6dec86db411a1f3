"""Plays problems against an environment. Training and evaluation both get their episodes here."""

import dataclasses
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from workers.data.problem import Message, Problem
from workers.envs.env import Env, Reward
from workers.models.renderer import Renderer
from workers.models.sample import Sample
from workers.sampling.sampler import Completion, Request, Sampler

StopReason = Literal["stop", "length", "max_turns", "max_length"]


@dataclass(frozen=True)
class Limits:
    max_tokens: int
    """In one reply."""
    max_length: int
    """In the whole episode."""
    max_turns: int = 32


@dataclass
class Episode:
    problem: Problem
    conversation: list[Message]
    tokens: list[int]
    """The prompt, then the very tokens that were sampled, with the environment's turns between them."""
    draws: random.Random = field(repr=False, compare=False)
    sampled: list[int] = field(default_factory=list)
    """The positions in `tokens` that the policy wrote."""
    logprobs: list[float] = field(default_factory=list)
    replies: list[Completion] = field(default_factory=list)
    reward: Reward = field(default_factory=lambda: Reward(None))
    stop_reason: StopReason = "stop"
    policy_version: int = 0
    """How many RL updates the policy that sampled it had had."""
    generation_seconds: float = field(default=0.0, compare=False)
    """How long it waited for the sampler, which served other episodes at the same time."""
    scoring_seconds: float = field(default=0.0, compare=False)
    """Likewise for the environment."""

    @property
    def is_truncated(self) -> bool:
        return any(reply.stop_reason == "length" for reply in self.replies)

    def as_sample(self, weight: float) -> Sample:
        return Sample(self.tokens, self.sampled, [weight] * len(self.sampled), self.logprobs)


def rollout(
    problems: Sequence[Problem],
    env: Env,
    sampler: Sampler,
    renderer: Renderer,
    limits: Limits,
    *,
    seeds: Sequence[str],
    group_size: int = 1,
    temperature: float = 0.0,
) -> list[list[Episode]]:
    """A group of episodes for each problem. A problem's seed decides all the draws of its group."""
    groups = []
    for problem, seed in zip(problems, seeds, strict=True):
        opening = env.start(problem)
        prompt = renderer.prompt(opening)
        draws = [random.Random(f"{seed}/{member}") for member in range(group_size)]
        groups.append([Episode(problem, list(opening), list(prompt), draw) for draw in draws])

    playing = [episode for group in groups for episode in group]
    while playing := [episode for episode in playing if _may_reply(episode, limits)]:
        requests = [
            Request(e.tokens, min(limits.max_tokens, limits.max_length - len(e.tokens)), e.draws.getrandbits(63))
            for e in playing
        ]
        started = time.monotonic()
        completions = sampler.sample(requests, temperature)
        sampled = time.monotonic()
        for episode, completion in zip(playing, completions, strict=True):
            episode.sampled += range(len(episode.tokens), len(episode.tokens) + len(completion.tokens))
            episode.tokens = episode.tokens + completion.tokens
            episode.logprobs += completion.logprobs
            episode.replies.append(completion)
            message = renderer.reply(completion.tokens, episode.tokens[: -len(completion.tokens)])
            episode.conversation.append(message | {"token_ids": completion.tokens})
            episode.stop_reason = completion.stop_reason
        outcomes = env.step_all([(episode.problem, episode.conversation) for episode in playing])
        scored = time.monotonic()
        for episode in playing:
            episode.generation_seconds += sampled - started
            episode.scoring_seconds += scored - sampled
        playing = [e for e, outcome in zip(playing, outcomes, strict=True) if _goes_on(e, outcome, renderer)]
    return groups


def _may_reply(episode: Episode, limits: Limits) -> bool:
    if len(episode.tokens) >= limits.max_length:
        episode.stop_reason, why = "max_length", f"{len(episode.tokens)} tokens leave no room for a reply"
    elif len(episode.replies) >= limits.max_turns:
        episode.stop_reason, why = "max_turns", f"no reward after {limits.max_turns} turns"
    else:
        return True
    # A policy that used up its limits has failed. One that never got a turn has not been tested.
    episode.reward = Reward(None, correct=False if episode.replies else None, valid=False, error=why)
    return False


def _goes_on(episode: Episode, outcome: list[Message] | Reward, renderer: Renderer) -> bool:
    if isinstance(outcome, Reward):
        if outcome.value is not None and not math.isfinite(outcome.value):
            outcome = dataclasses.replace(outcome, value=None, parts={}, error=f"the reward was {outcome.value}")
        episode.reward = outcome
        return False
    episode.tokens = episode.tokens + renderer.bridge(episode.conversation[:-1], episode.replies[-1].tokens, outcome)
    episode.conversation += outcome
    return True
