"""Rolls a policy out in an environment. Training and evaluation both get their episodes here."""

import copy
import dataclasses
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from workers.chat.renderer import Renderer
from workers.data.problem import Message, Problem
from workers.envs.env import Env, Limit, Reward
from workers.models.sample import Sample
from workers.sampling.sampler import Completion, Request, Sampler

StopReason = Literal["stop", "length"] | Limit
_RESAMPLES = 3


@dataclass(frozen=True)
class Limits:
    max_tokens: int
    """In one reply."""
    max_length: int
    """In the whole episode."""


@dataclass(frozen=True)
class Turn:
    """One reply of the policy, with what came before it and what the environment said to it."""

    history: list[Message]
    reply: Message
    """It may have `reasoning_content` and `tool_calls`."""
    feedback: list[Message]
    """The environment's messages. Empty where it answered with the reward."""
    tokens: list[int]
    """Those of the reply that carry loss."""
    logprobs: list[float]
    """The sampler's, one for each token."""
    is_truncated: bool

    @property
    def text(self) -> str:
        return str(self.reply["content"])


class ReplyStart(NamedTuple):
    """Where a reply begins in an episode's `conversation`, `tokens` and `sampled`."""

    message: int
    token: int
    sampled: int


@dataclass
class Episode:
    problem: Problem
    conversation: list[Message]
    tokens: list[int]
    """The prompt, then the very tokens that were sampled, with the environment's turns between them."""
    rng: random.Random = field(repr=False, compare=False)
    sampled: list[int] = field(default_factory=list)
    """The positions in `tokens` that the policy wrote."""
    logprobs: list[float] = field(default_factory=list)
    replies: list[Completion] = field(default_factory=list)
    starts: list[ReplyStart] = field(default_factory=list)
    reward: Reward = field(default_factory=lambda: Reward(None))
    stop_reason: StopReason = "stop"
    policy_version: int = 0
    """How many RL steps the policy that sampled it had had."""
    generation_seconds: float = field(default=0.0, compare=False)
    """How long it waited for the sampler, which served other episodes at the same time."""
    scoring_seconds: float = field(default=0.0, compare=False)
    """How long it waited for the environment, which scored other episodes too."""

    @property
    def is_truncated(self) -> bool:
        return any(reply.stop_reason == "length" for reply in self.replies)

    @property
    def turns(self) -> list[Turn]:
        chat, turns = self.conversation, []
        bounds = pairwise([*self.starts, ReplyStart(len(chat), len(self.tokens), len(self.sampled))])
        for reply, (start, end) in zip(self.replies, bounds, strict=True):
            at, own = start.message, slice(start.sampled, end.sampled)
            tokens, cut = [self.tokens[place] for place in self.sampled[own]], reply.stop_reason == "length"
            turns.append(Turn(chat[:at], chat[at], chat[at + 1 : end.message], tokens, self.logprobs[own], cut))
        return turns

    @property
    def prompt_length(self) -> int:
        return self.starts[0].token if self.starts else len(self.tokens)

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
    distinct: bool = False,
) -> list[list[Episode]]:
    """A group of episodes for each problem. A problem's seed decides all the draws of its group.

    With `distinct`, a reply that leaves an episode the same as another of its group is drawn again.
    """

    def draw(episodes: list[Episode]) -> list[Completion]:
        return sampler.sample([_request(episode, limits) for episode in episodes], temperature) if episodes else []

    groups = []
    for problem, seed in zip(problems, seeds, strict=True):
        opening = env.start(problem)
        prompt = renderer.prompt(opening)
        rngs = [random.Random(f"{seed}/{member}") for member in range(group_size)]
        # A copy each, because an environment keeps an episode's state in its messages.
        groups.append([Episode(problem, copy.deepcopy(opening), list(prompt), rng) for rng in rngs])

    group_of = {id(episode): number for number, group in enumerate(groups) for episode in group}
    active = [episode for group in groups for episode in group]
    while active := [episode for episode in active if _may_reply(episode, env, limits)]:
        started = time.monotonic()
        completions = _distinct_replies(active, group_of, draw) if distinct else draw(active)
        sampled = time.monotonic()
        for episode, completion in zip(active, completions, strict=True):
            episode.starts.append(ReplyStart(len(episode.conversation), len(episode.tokens), len(episode.sampled)))
            episode.sampled += range(len(episode.tokens), len(episode.tokens) + len(completion.tokens))
            episode.tokens = episode.tokens + completion.tokens
            episode.logprobs += completion.logprobs
            episode.replies.append(completion)
            message = renderer.reply(completion.tokens, episode.tokens[: -len(completion.tokens)], episode.conversation)
            episode.conversation.append(message | {"token_ids": completion.tokens})
            episode.stop_reason = completion.stop_reason
        outcomes = env.step_all([(episode.problem, episode.conversation) for episode in active])
        scored = time.monotonic()
        for episode in active:
            episode.generation_seconds += sampled - started
            episode.scoring_seconds += scored - sampled
        active = [e for e, outcome in zip(active, outcomes, strict=True) if _continues(e, outcome, renderer)]
    return groups


def _request(episode: Episode, limits: Limits) -> Request:
    room = min(limits.max_tokens, limits.max_length - len(episode.tokens))
    return Request(episode.tokens, room, episode.rng.getrandbits(63))


def _distinct_replies(
    episodes: list[Episode], group_of: dict[int, int], draw: Callable[[list[Episode]], list[Completion]]
) -> list[Completion]:
    """A reply for each episode, which is drawn again if it would make the episode equal to another of its group."""
    seen: set[tuple[int, ...]] = set()

    def is_new(episode: Episode, reply: Completion) -> bool:
        known = len(seen)
        seen.add((group_of[id(episode)], *episode.tokens, *reply.tokens))
        return len(seen) > known

    replies = draw(episodes)
    duplicates = [at for at, reply in enumerate(replies) if not is_new(episodes[at], reply)]
    resampled = iter(draw([episodes[at] for at in duplicates for _ in range(_RESAMPLES)]))
    for at in duplicates:
        candidates = [next(resampled) for _ in range(_RESAMPLES)]
        replies[at] = next((reply for reply in candidates if is_new(episodes[at], reply)), replies[at])
    return replies


def _may_reply(episode: Episode, env: Env, limits: Limits) -> bool:
    own = env.playing(episode.problem)
    limit: Limit
    if len(episode.replies) >= own.max_turns:
        limit, why = "max_turns", f"no reward after {own.max_turns} turns"
    elif len(episode.tokens) >= limits.max_length:
        limit, why = "max_length", f"{len(episode.tokens)} tokens leave no room for a reply"
    else:
        return True
    # A policy that used up its limits has failed. One that never got a turn has not been tested.
    reward = own.cut_off(episode.problem, episode.conversation, limit) if episode.replies else None
    reward = reward or Reward(None, correct=False if episode.replies else None, error=why)
    episode.stop_reason, episode.reward = limit, dataclasses.replace(reward, valid=False)
    return False


def _continues(episode: Episode, outcome: list[Message] | Reward, renderer: Renderer) -> bool:
    if isinstance(outcome, Reward):
        if outcome.value is not None and not math.isfinite(outcome.value):
            outcome = dataclasses.replace(outcome, value=None, parts={}, error=f"the reward was {outcome.value}")
        episode.reward = outcome
        return False
    bridge = renderer.bridge(episode.conversation, episode.replies[-1].tokens, outcome)
    if episode.tokens[-1] in renderer.stop_ids:
        if bridge[:1] != episode.tokens[-1:]:
            # The template ends an earlier reply with another token, which the policy did not draw.
            del episode.sampled[-1], episode.logprobs[-1]
        episode.tokens = episode.tokens[:-1]
    episode.tokens = episode.tokens + bridge
    episode.conversation += outcome
    return True
