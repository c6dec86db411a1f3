"""The interface between a policy and a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from workers.data.problem import Message, Problem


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


Turn = tuple[Problem, list[Message]]
"""A problem, and a conversation that ends with the policy's reply."""
Scorer = Callable[[Sequence[Turn]], list[Reward]]
"""One part of a reward. A value of None with no error means that the part returned None."""


class Env(ABC):
    """Single-turn tasks return a `Reward` from their first step."""

    def start(self, problem: Problem) -> list[Message]:
        return problem.messages

    @abstractmethod
    def step(self, problem: Problem, conversation: list[Message]) -> list[Message] | Reward:
        """Answer a conversation that ends with the policy's reply: with the next messages, or with the reward."""

    def step_all(self, turns: Sequence[Turn]) -> list[list[Message] | Reward]:
        """One step of many episodes. Override it where scoring in bulk is cheaper."""
        return [self.step(problem, conversation) for problem, conversation in turns]
