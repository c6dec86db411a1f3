"""The environment of a task with tools or an outside environment: their sessions, scored by the task's rubric."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from workers.data.problem import Message, Problem
from workers.envs.env import Limit, Reward
from workers.envs.episode_settings import ENVIRONMENT, EpisodeOptions
from workers.envs.rubric import RubricEnv
from workers.envs.session import Ending, PacedEnv, Session, SessionFactory


class AgentEnv(PacedEnv):
    def __init__(self, factory: SessionFactory, rubric: RubricEnv, options: EpisodeOptions) -> None:
        self._factory, self._rubric = factory, rubric
        self.max_turns, self.max_open = options.max_turns, options.max_open
        self.timeout, self.lockstep = options.timeout, options.lockstep
        self._unclosed: set[Session] = set()

    def start(self, problem: Problem) -> list[Message]:
        return self._factory.opening(problem)

    def step(self, problem: Problem, conversation: list[Message]) -> list[Message] | Reward:
        raise TypeError("its episodes are played through sessions")

    def session(self, problem: Problem) -> Session:
        return _ClosedOnce(self._factory.session(problem), self._unclosed)

    def score_alone(self, problem: Problem, conversation: list[Message], own: Reward) -> dict[str, Reward]:
        return {ENVIRONMENT: own} | self._rubric.overlapping_scores((problem, _as_answered(conversation, own)))

    def score_together(self, endings: Sequence[Ending]) -> list[Reward | None]:
        turns = [(each.problem, _as_answered(each.conversation, each.scores[ENVIRONMENT])) for each in endings]
        rewards = self._rubric.score(turns, [each.scores for each in endings])
        return [
            # What was cut off is not right. Where the task gives no verdicts, it gets none either.
            replace(reward, answer=each.scores[ENVIRONMENT].answer, correct=reward.correct and not each.limit)
            for each, reward in zip(endings, rewards, strict=True)
        ]

    def close(self) -> None:
        """A stage that is stopped while it samples in the background leaves sessions open."""
        for session in list(self._unclosed):
            with suppress(Exception):
                session.close()
        self._factory.close()


class _ClosedOnce(Session):
    def __init__(self, session: Session, unclosed: set[Session]) -> None:
        self._session, self._unclosed, self._closing = session, unclosed, threading.Lock()
        unclosed.add(self)

    def reserve(self, seconds: float) -> bool:
        return self._session.reserve(seconds)

    def open(self, opening: list[Message]) -> list[Message]:
        return self._session.open(opening)

    def step(self, conversation: list[Message]) -> list[Message] | Reward:
        return self._session.step(conversation)

    def cut_off(self, conversation: list[Message], limit: Limit) -> Reward:
        return self._session.cut_off(conversation, limit)

    def metrics(self) -> dict[str, float]:
        return self._session.metrics()

    def close(self) -> None:
        if self._closing.acquire(blocking=False):
            self._unclosed.discard(self)
            self._session.close()


def _as_answered(conversation: list[Message], own: Reward) -> list[Message]:
    """A rubric reads the last message, which must be the policy's: a tool's result may well hold the answer."""
    last = max(at for at, message in enumerate(conversation) if message["role"] == "assistant")
    reply = conversation[last] if own.answer is None else {"role": "assistant", "content": own.answer}
    return [*conversation[:last], reply]
