"""Keeps the episodes of one rollout that go at their own pace: opens them, waits for them, and always closes them."""

import dataclasses
import functools
import math
import time
from collections import Counter, deque
from collections.abc import Mapping
from concurrent.futures import Future
from queue import Empty, SimpleQueue

from workers.data.problem import Message
from workers.envs.env import Limit, Reward
from workers.envs.session import Ending, PacedEnv
from workers.sampling.episode import Episode
from workers.sampling.episode_thread import EpisodeThread, Failed, Queued, Report, Said, Scored
from workers.sampling.sampler import Completion

_CLOSING_SECONDS = 10
_DEADLINE_CHECK_SECONDS = 0.2

News = list[Message] | Completion
"""What the environment has said to an episode, or the reply that was sampled for it."""


class PacedEpisodes:
    """Episodes are named by their place in the rollout."""

    def __init__(self, episodes: Mapping[int, tuple[Episode, PacedEnv]]) -> None:
        self._episodes = episodes
        self._unopened: dict[PacedEnv, deque[int]] = {}
        for at, (_, env) in episodes.items():
            self._unopened.setdefault(env, deque()).append(at)
        self._threads: dict[int, EpisodeThread] = {}
        self._reports: SimpleQueue[tuple[int, Report | Future[Completion]]] = SimpleQueue()
        self._open: set[int] = set()
        self._counts: Counter[PacedEnv] = Counter()
        self._busy: set[int] = set()
        """Those that wait for their session."""
        self._limits: dict[int, Limit] = {}
        self._ends: dict[int, Scored | Failed] = {}

    def __contains__(self, at: int) -> bool:
        return at in self._episodes

    @property
    def is_over(self) -> bool:
        return len(self._ends) == len(self._episodes)

    def step(self, at: int) -> None:
        self._busy.add(at)
        self._threads[at].step()

    def cut_off(self, at: int, limit: Limit) -> None:
        self._busy.add(at)
        self._limits[at] = limit
        self._threads[at].cut_off(limit)

    def drop(self, at: int, failure: Failed) -> None:
        self._threads[at].abandon()
        self._ends[at] = failure
        self._release(at)

    def expect(self, at: int, reply: Future[Completion]) -> None:
        reply.add_done_callback(lambda done: self._reports.put((at, done)))

    def wait(self, patience: float, *, has_work: bool) -> dict[int, News]:
        """Waits for news, unless the caller `has_work`, and then up to `patience` seconds for the other sessions."""
        news: dict[int, News] = {}
        until = time.monotonic() + patience if has_work else math.inf
        while True:
            self._open_more()
            done = self.is_over or ((news or has_work) and (not self._busy or time.monotonic() >= until))
            seconds = 0 if done else min(_DEADLINE_CHECK_SECONDS, max(0, until - time.monotonic()))
            try:
                at, report = self._reports.get(timeout=seconds)
            except Empty:
                self._drop_overdue()
                if done:
                    return dict(sorted(news.items()))
            else:
                if at not in self._ends and (found := self._take(at, report)) is not None:
                    news[at], until = found, min(until, time.monotonic() + patience)

    def rewards(self) -> dict[int, tuple[Reward | None, Limit | None]]:
        """Once it is over: each episode's reward, and the limit that cut it off."""
        rewards: dict[int, Reward | None] = {}
        endings: dict[PacedEnv, dict[int, Ending]] = {}
        for at, (episode, env) in self._episodes.items():
            episode.scoring_seconds += self._threads[at].seconds
            if isinstance(end := self._ends[at], Failed):
                episode.stop_reason = "timeout" if end.timed_out else episode.stop_reason
                rewards[at] = Reward(None, valid=False, error=end.why)
            else:
                ending = Ending(episode.problem, episode.conversation, self._limits.get(at), end.scores)
                endings.setdefault(env, {})[at] = ending
        for env, own in endings.items():
            rewards.update(zip(own, env.score_together(list(own.values())), strict=True))
        for at, reward in rewards.items():
            if reward and (metrics := self._threads[at].session.metrics()):
                rewards[at] = dataclasses.replace(reward, parts=metrics | reward.parts)
        return {at: (rewards[at], self._limits.get(at)) for at in self._episodes}

    def close(self) -> None:
        for at in self._open:
            self._threads[at].abandon()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads.values():
            thread.closed.wait(max(0, deadline - time.monotonic()))

    def _take(self, at: int, report: Report | Future[Completion]) -> News | None:
        match report:
            case BaseException():
                raise report
            case Future():
                return report.result()
            case Said():
                self._busy.discard(at)
                return report.messages
            case Queued():
                self._busy.discard(at)
                return None
            case Scored() | Failed():
                self._ends[at] = report
        self._release(at)
        return None

    def _open_more(self) -> None:
        for env, waiting in self._unopened.items():
            while waiting and self._counts[env] < (env.max_open or math.inf):
                at = waiting.popleft()
                self._counts[env] += 1
                self._open.add(at)
                self._busy.add(at)
                self._threads[at] = EpisodeThread(self._episodes[at][0], env, functools.partial(self._report, at))

    def _report(self, at: int, report: Report) -> None:
        self._reports.put((at, report))

    def _release(self, at: int) -> None:
        self._busy.discard(at)
        if at in self._open:
            self._open.remove(at)
            self._counts[self._episodes[at][1]] -= 1

    def _drop_overdue(self) -> None:
        for at in list(self._open):
            if (deadline := self._threads[at].deadline) and time.monotonic() > deadline:
                self.drop(at, self._threads[at].timeout())
