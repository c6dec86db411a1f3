"""An episode: its messages, its tokens, and which of them the policy sampled."""

import random
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from workers.data.problem import Message, Problem
from workers.envs.env import Limit, Reward
from workers.models.sample import Sample
from workers.sampling.sampler import Completion

StopReason = Literal["stop", "length", "timeout"] | Limit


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
