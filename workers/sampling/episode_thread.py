"""Runs one episode's session in a thread of its own, which reports to the rollout and waits for its orders."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Literal, TypeVar

from workers.data.problem import Message
from workers.envs.env import Limit, Reward
from workers.envs.session import PacedEnv
from workers.envs.user_code import explain
from workers.sampling.episode import Episode
from workers.stage.errors import StageError

T = TypeVar("T")


@dataclass(frozen=True)
class Said:
    messages: list[Message]
    """The opening, or the answer to the last reply."""


class Queued:
    """It waits for a place in its environment, which may be free only once other episodes have ended."""


class Closed:
    pass


@dataclass(frozen=True)
class Scored:
    scores: dict[str, Reward]


@dataclass(frozen=True)
class Failed:
    why: str
    timed_out: bool = False


Report = Said | Queued | Closed | Scored | Failed | BaseException
"""A thread's last is `Scored`, `Failed`, or an exception that is to fail the stage."""


class _TimedOut(Exception):
    pass


class EpisodeThread:
    def __init__(self, episode: Episode, env: PacedEnv, report: Callable[[Report], None]) -> None:
        self._episode, self._env, self._report = episode, env, report
        self.session = env.session(episode.problem)
        self.seconds = 0.0
        """How long the environment has taken."""
        self.deadline: float | None = None
        """When its time runs out, while a call to the session is under way."""
        self._orders: SimpleQueue[Literal["step"] | Limit | None] = SimpleQueue()
        self._is_stepping = False
        self._closing, self.closed = threading.Lock(), threading.Event()
        # A daemon, so that a tool which hangs cannot keep a stopped stage alive.
        threading.Thread(target=self._run, daemon=True).start()

    def step(self) -> None:
        self._orders.put("step")

    def cut_off(self, limit: Limit) -> None:
        self._orders.put(limit)

    def abandon(self) -> None:
        """Close the session, without waiting for a step that is under way. One that is opening closes once it has."""
        self._orders.put(None)
        if self._is_stepping:
            threading.Thread(target=self._close, daemon=True).start()

    def timeout(self) -> Failed:
        return Failed(f"the environment took over {self._env.timeout:g} s (task.episodes.timeout)", timed_out=True)

    def _run(self) -> None:
        try:
            try:
                own = self._play()
            finally:
                self._timed(self._close, limited=False)
            if own is not None:
                self._report(Closed())
                started = time.monotonic()
                scores = self._env.score_alone(self._episode.problem, self._episode.conversation, own)
                self.seconds += time.monotonic() - started
                self._report(Scored(scores))
        except _TimedOut:
            self._report(self.timeout())
        except StageError as error:
            self._report(error)
        except Exception as error:
            self._report(Failed(explain(error)))
        except BaseException as error:
            self._report(error)

    def _play(self) -> Reward | None:
        """The session's own reward. None if the episode was abandoned."""
        episode, session = self._episode, self.session
        if not session.reserve(0):
            self._report(Queued())
            while not session.reserve(1):
                if not self._orders.empty():
                    return None
        outcome: list[Message] | Reward = self._timed(lambda: session.open(episode.conversation))
        while not isinstance(outcome, Reward):
            self._report(Said(outcome))
            if (order := self._orders.get()) is None:
                return None
            self._is_stepping = True
            if not self._orders.empty():  # It was abandoned before the flag was up.
                return None
            outcome = self._timed(self._call_for(order))
            self._is_stepping = False
        return outcome

    def _call_for(self, order: Literal["step"] | Limit) -> Callable[[], list[Message] | Reward]:
        chat = self._episode.conversation
        return lambda: self.session.step(chat) if order == "step" else self.session.cut_off(chat, order)

    def _timed(self, call: Callable[[], T], *, limited: bool = True) -> T:
        started, limit = time.monotonic(), self._env.timeout
        self.deadline = limit and started + limit - (self.seconds if limited else 0)
        try:
            result = call()
        finally:
            self.deadline, self.seconds = None, self.seconds + time.monotonic() - started
        # The rollout sees a deadline pass only between its batches.
        if limited and limit and self.seconds > limit:
            raise _TimedOut
        return result

    def _close(self) -> None:
        if self._closing.acquire(blocking=False):
            try:
                self.session.close()
            except Exception as error:
                print(f"Warning: an episode's environment failed to close: {explain(error)}", flush=True)
            finally:
                self.closed.set()
