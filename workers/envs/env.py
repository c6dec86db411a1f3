"""The interface between a policy and a task."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from workers.data.problem import Message, Problem

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Reward:
    value: float | None
    """What RL maximises. None when scoring failed: the episode is counted and left out, not scored 0."""
    correct: bool | None = None
    """Whether the reply is right, by a check that is independent of `value` where the task has one."""
    valid: bool = True
    """Whether the reply has the form that the task asks for."""
    parts: dict[str, float] = field(default_factory=dict)
    """The named parts of `value`, each logged."""
    error: str | None = None
    """Why scoring failed."""
    answer: str | None = None
    """What the episode finally answered, where that is not its last reply."""
    diversity: float | None = None
    """From 0 to 1: how varied the episode's approach was. Rejection fine-tuning favours the varied."""

    @property
    def is_right(self) -> bool:
        """By the check, or where nothing gave a verdict, by a reward of 1 or more."""
        return (self.value or 0) >= 1 if self.correct is None else self.correct


Limit = Literal["max_turns", "max_length"]
Turn = tuple[Problem, list[Message]]
"""A problem, and a conversation that ends with the policy's reply."""
Scorer = Callable[[Sequence[Turn]], list[Reward]]
"""One part of a reward. A value of None with no error means that the part returned None."""
Script = Sequence[str]
"""The replies of a policy that reads nothing, one a turn. The last must end the episode."""


class Env(ABC):
    """Single-turn tasks return a `Reward` from their first step."""

    max_turns: int = 32
    """The most replies in an episode."""
    concurrency: int = 16
    """How many episodes may be in `step` at once, each in a thread. With 1, they come in order and in one thread."""

    def start(self, problem: Problem) -> list[Message]:
        return problem.messages

    @abstractmethod
    def step(self, problem: Problem, conversation: list[Message]) -> list[Message] | Reward:
        """Answer a conversation that ends with the policy's reply: with the next messages, or with the reward."""

    def step_all(self, turns: Sequence[Turn]) -> list[list[Message] | Reward]:
        """One step of many episodes. Override it where scoring in bulk is cheaper."""
        return concurrently(lambda turn: self.step(*turn), turns, self.concurrency)

    def cut_off(self, problem: Problem, conversation: list[Message], limit: Limit) -> Reward | None:
        """The reward of an episode that a limit ended after the environment's turn. None leaves it unscored."""
        return None

    def playing(self, problem: Problem) -> "Env":
        """The environment whose `max_turns` and `cut_off` hold for this problem."""
        return self


class BatchEnv(Env):
    """An environment that overrides `step_all`, and takes a single step as a batch of one."""

    def step(self, problem: Problem, conversation: list[Message]) -> list[Message] | Reward:
        return self.step_all([(problem, conversation)])[0]


class ScriptedEnv(BatchEnv):
    """An environment whose replies are actions, so that it must say itself what a naive baseline does."""

    @abstractmethod
    def baselines(self, answers: Mapping[str, Sequence[str]]) -> dict[str, list[Script]]:
        """For each naive baseline, the scripts that it draws from. `answers` has those of the general policies."""

    def play(self, problems: Sequence[Problem], scripts: Sequence[Script]) -> list[tuple[list[Message], Reward]]:
        """Each problem's conversation and reward."""
        chats = [self.start(problem) for problem in problems]
        rewards: dict[int, Reward] = {}
        for turn in range(max(map(len, scripts), default=0)):
            playing = [at for at in range(len(problems)) if at not in rewards]
            for at in playing:
                chats[at] = [*chats[at], {"role": "assistant", "content": scripts[at][turn]}]
            for at, outcome in zip(playing, self.step_all([(problems[at], chats[at]) for at in playing]), strict=True):
                if isinstance(outcome, Reward):
                    rewards[at] = outcome
                else:
                    chats[at] += outcome
        return [(chat, rewards[at]) for at, chat in enumerate(chats)]


def concurrently(function: Callable[[T], R], items: Sequence[T], max_threads: int) -> list[R]:
    """`map` in threads. The first failure is raised at once, and what has not begun by then never does."""
    if max_threads <= 1 or len(items) <= 1:
        return [function(item) for item in items]
    futures: list[Future[R]] = [Future() for _ in items]
    waiting = deque(zip(items, futures, strict=True))

    def work() -> None:
        with suppress(IndexError):
            while True:
                item, future = waiting.popleft()
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function(item))
                    except BaseException as error:
                        future.set_exception(error)

    try:
        # Daemons, unlike an executor's threads, so that a call which hangs cannot keep a stopped stage alive.
        for _ in range(min(max_threads, len(items))):
            threading.Thread(target=work, daemon=True).start()
        for future in as_completed(futures):
            future.result()
    finally:
        for future in futures:
            future.cancel()
    return [future.result() for future in futures]
