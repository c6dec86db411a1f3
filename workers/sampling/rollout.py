"""Rolls a policy out in an environment. Training and evaluation both get their episodes here."""

import copy
import dataclasses
import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from workers.chat.renderer import Renderer
from workers.data.problem import Message, Problem
from workers.envs.env import Env, Limit, Reward
from workers.envs.session import PacedEnv
from workers.sampling.episode import Episode, Limits, ReplyStart
from workers.sampling.episode_thread import Failed
from workers.sampling.pacing import PacedEpisodes
from workers.sampling.sampler import Completion, Request, Sampler, StreamingSampler

_RESAMPLES = 3
# How long a batch waits for the environment's other answers. Quicker ones always make the same batches, which on a CPU
# round alike.
_PATIENCE_SECONDS = 0.25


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
    groups = []
    for problem, seed in zip(problems, seeds, strict=True):
        opening = env.start(problem)
        prompt = [] if isinstance(env.playing(problem), PacedEnv) else renderer.prompt(opening)
        rngs = [random.Random(f"{seed}/{member}") for member in range(group_size)]
        # A copy each, because an environment keeps an episode's state in its messages.
        groups.append([Episode(problem, copy.deepcopy(opening), list(prompt), rng) for rng in rngs])
    _Rollout(groups, env, sampler, renderer, limits, temperature, distinct).play()
    return groups


class _Rollout:
    """Episodes of a `PacedEnv` reply whenever they are ready. The others step in bulk, a turn at a time.

    The sampler, the renderer and whatever scores in bulk are used by the calling thread alone.
    """

    def __init__(
        self,
        groups: list[list[Episode]],
        env: Env,
        sampler: Sampler,
        renderer: Renderer,
        limits: Limits,
        temperature: float,
        distinct: bool,
    ) -> None:
        self._env, self._sampler, self._renderer = env, sampler, renderer
        self._limits, self._temperature = limits, temperature
        self._episodes = [episode for group in groups for episode in group]
        self._group_of = {id(e): number for number, group in enumerate(groups) for e in group} if distinct else None
        played = ((at, episode, env.playing(episode.problem)) for at, episode in enumerate(self._episodes))
        paced = {at: (episode, own) for at, episode, own in played if isinstance(own, PacedEnv)}
        self._paced = PacedEpisodes(paced)
        # Replies are told apart within a batch, so a group must stay together.
        lockstep = distinct or any(own.lockstep for _, own in paced.values())
        self._submit = sampler.submit if isinstance(sampler, StreamingSampler) and not lockstep else None
        self._patience = math.inf if lockstep else 0 if self._submit else _PATIENCE_SECONDS
        self._asked: dict[int, float] = {}

    def play(self) -> None:
        in_bulk = [at for at in range(len(self._episodes)) if at not in self._paced]
        with closing(self._paced) as paced:
            while in_bulk or not paced.is_over:
                ready = list(in_bulk)
                for at, news in paced.wait(self._patience, has_work=bool(in_bulk)).items():
                    if isinstance(news, Completion):
                        self._add_reply(at, news)
                    else:
                        self._add_messages(self._episodes[at], news)
                        ready.append(at)
                in_bulk = self._step_in_bulk(self._reply([at for at in sorted(ready) if self._may_reply(at)]))
        for at, (reward, limit) in paced.rewards().items():
            self._end(self._episodes[at], reward, limit)

    def _reply(self, ready: list[int]) -> list[int]:
        """Has them reply, or sends their requests off. Returns those that step in bulk."""
        self._asked |= dict.fromkeys(ready, time.monotonic())
        batch = []
        for at in ready:
            if self._submit and at in self._paced:
                self._paced.expect(at, self._submit(self._request(self._episodes[at]), self._temperature))
            else:
                batch.append(at)
        episodes = [self._episodes[at] for at in batch]
        replies = _distinct_replies(episodes, self._group_of, self._draw) if self._group_of else self._draw(episodes)
        for at, reply in zip(batch, replies, strict=True):
            self._add_reply(at, reply)
        return [at for at in batch if at not in self._paced]

    def _draw(self, episodes: list[Episode]) -> list[Completion]:
        return self._sampler.sample(list(map(self._request, episodes)), self._temperature) if episodes else []

    def _request(self, episode: Episode) -> Request:
        room = min(self._limits.max_tokens, self._limits.max_length - len(episode.tokens))
        return Request(episode.tokens, room, episode.rng.getrandbits(63))

    def _add_reply(self, at: int, completion: Completion) -> None:
        episode = self._episodes[at]
        episode.generation_seconds += time.monotonic() - self._asked[at]
        message = self._renderer.reply(completion.tokens, episode.tokens, episode.conversation)
        episode.starts.append(ReplyStart(len(episode.conversation), len(episode.tokens), len(episode.sampled)))
        episode.sampled += range(len(episode.tokens), len(episode.tokens) + len(completion.tokens))
        episode.tokens = episode.tokens + completion.tokens
        episode.logprobs += completion.logprobs
        episode.replies.append(completion)
        episode.conversation.append(message := message | {"token_ids": completion.tokens})
        episode.stop_reason = completion.stop_reason
        if at in self._paced:
            message |= {"is_truncated": True} if completion.stop_reason == "length" else {}
            self._paced.step(at)

    def _step_in_bulk(self, places: list[int]) -> list[int]:
        """Returns those that go on."""
        episodes, started = [self._episodes[at] for at in places], time.monotonic()
        outcomes = self._env.step_all([(each.problem, each.conversation) for each in episodes]) if places else []
        seconds = time.monotonic() - started
        for episode, outcome in zip(episodes, outcomes, strict=True):
            episode.scoring_seconds += seconds
            if isinstance(outcome, Reward):
                self._end(episode, outcome)
            else:
                self._add_messages(episode, outcome)
        return [at for at, outcome in zip(places, outcomes, strict=True) if not isinstance(outcome, Reward)]

    def _add_messages(self, episode: Episode, messages: list[Message]) -> None:
        if not episode.replies:
            episode.conversation, episode.tokens = messages, self._renderer.prompt(messages)
            return
        bridge = self._renderer.bridge(episode.conversation, episode.replies[-1].tokens, messages)
        if episode.tokens[-1] in self._renderer.stop_ids:
            if bridge[:1] != episode.tokens[-1:]:
                # The template ends an earlier reply with another token, which the policy did not draw.
                del episode.sampled[-1], episode.logprobs[-1]
            episode.tokens = episode.tokens[:-1]
        episode.tokens = episode.tokens + bridge
        episode.conversation += messages

    def _may_reply(self, at: int) -> bool:
        """An episode that may not is cut off."""
        episode = self._episodes[at]
        own = self._env.playing(episode.problem)
        limit: Limit
        if len(episode.replies) >= own.max_turns:
            limit = "max_turns"
        elif len(episode.tokens) >= self._limits.max_length:
            limit = "max_length"
        else:
            return True
        if at not in self._paced:
            reward = own.cut_off(episode.problem, episode.conversation, limit) if episode.replies else None
            self._end(episode, reward, limit)
        elif episode.replies:
            self._paced.cut_off(at, limit)
        else:
            episode.stop_reason = limit
            self._paced.drop(at, Failed(_why_cut_off(episode, limit)))
        return False

    @staticmethod
    def _end(episode: Episode, reward: Reward | None, limit: Limit | None = None) -> None:
        if limit:
            # A policy that used up its limits has failed. One that never got a turn has not been tested.
            unscored = Reward(None, correct=False if episode.replies else None, error=_why_cut_off(episode, limit))
            episode.stop_reason, reward = limit, dataclasses.replace(reward or unscored, valid=False)
        assert reward
        if reward.value is not None and not math.isfinite(reward.value):
            reward = dataclasses.replace(reward, value=None, parts={}, error=f"the reward was {reward.value}")
        episode.reward = reward


def _why_cut_off(episode: Episode, limit: Limit) -> str:
    if limit == "max_turns":
        return f"no reward after {len(episode.replies)} turns"
    return f"{len(episode.tokens)} tokens leave no room for a reply"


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
