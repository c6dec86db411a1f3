"""Environments whose episodes each have a state and a thread of their own, and so go at their own pace."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from workers.data.problem import Message, Problem
from workers.envs.env import Env, Limit, Reward


class Session(ABC):
    """One episode's side of an environment. Its methods are called in the episode's thread, one at a time.

    A `StageError` from them fails the stage. Any other exception leaves the episode unscored.
    """

    def reserve(self, seconds: float) -> bool:
        """Whether it got a place, within about that long, in an environment that has few. It is asked until it has."""
        return True

    def open(self, opening: list[Message]) -> list[Message]:
        """The messages to which the policy first replies. `opening` is its own copy of the environment's `start`."""
        return opening

    @abstractmethod
    def step(self, conversation: list[Message]) -> list[Message] | Reward:
        """Answer the policy's reply: with the next messages, or at the end with the environment's own reward."""

    def cut_off(self, conversation: list[Message], limit: Limit) -> Reward:
        """The environment's own reward for an episode that a limit ended after the environment's turn."""
        return Reward(None)

    def metrics(self) -> dict[str, float]:
        """Logged beside the reward's parts, however the episode ended."""
        return {}

    def close(self) -> None:  # noqa: B027 - most hold nothing
        """Called once, even if `open` failed. If `step` hangs, it is called beside it, from another thread."""


class SessionFactory(ABC):
    """The user's tools, or an outside environment. It starts no process or connection before a session opens."""

    has_reward: bool = True
    """Whether its sessions end with a reward of their own. If not, they end with `Reward(None)`."""

    def opening(self, problem: Problem) -> list[Message]:
        """As much of the opening as is known without a session."""
        return problem.messages

    def whole_opening(self, problem: Problem) -> list[Message]:
        """What the policy first sees, for a stage that plays no episode. It may open a session to find out."""
        return self.opening(problem)

    @abstractmethod
    def session(self, problem: Problem) -> Session:
        """It must not block: that is for `Session.open`."""

    def close(self) -> None:  # noqa: B027 - most hold nothing
        """Called as the stage ends, after its sessions have closed."""


@dataclass(frozen=True)
class Ending:
    problem: Problem
    conversation: list[Message]
    limit: Limit | None
    """The one that cut the episode off, if any did."""
    scores: dict[str, Reward]
    """What `PacedEnv.score_alone` gave."""


class PacedEnv(Env):
    """The rollout plays it through sessions, and never calls its `step`."""

    max_open: int | None = None
    timeout: float | None = None
    """The most seconds that one session may take in all. Waiting for the policy does not count."""
    lockstep: bool = False

    @abstractmethod
    def session(self, problem: Problem) -> Session: ...

    @abstractmethod
    def score_alone(self, problem: Problem, conversation: list[Message], own: Reward) -> dict[str, Reward]:
        """The scoring that may overlap other episodes'. Called in the episode's thread, once its session is closed."""

    @abstractmethod
    def score_together(self, endings: Sequence[Ending]) -> list[Reward | None]:
        """The rewards, in the rollout's own thread once all have ended. None for a cut-off episode that has none."""
