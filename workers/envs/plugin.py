"""What general code may ask of a plug-in: an environment that goes around the task's reward, and may cost money.

`workers.envs.registry` says which plug-ins there are.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from workers.data.problem import Message, Problem
from workers.envs.env import BatchEnv, Env, Reward
from workers.stage.files import JsonObject

Script = Sequence[str]
"""The replies of a policy that reads nothing, one a turn. The last must end the episode."""
Results = Callable[[str], JsonObject]
"""A trial's result, by the name of the stage. Empty for a stage that did not run."""


class Resources(Protocol):
    """What the environments of one stage share, such as clients and a budget. It opens and closes with the stage."""

    epoch: int | None = None
    """The training epoch to which use is charged from now on."""

    @property
    def in_use(self) -> bool:
        """Whether any environment draws on them, so that an episode which is lost has been paid for."""

    def exhausted(self) -> bool:
        """Whether the run must stop."""

    def aborted(self, error: str | None) -> bool:
        """Whether an episode with this `Reward.error` ended only because they were exhausted."""

    def stop_reason(self, step: int) -> str:
        """For the result of a training run that exhausted them."""

    def exhausted_message(self) -> str:
        """The error of an evaluation that exhausted them."""

    def close(self) -> None:
        """Begin no more work."""

    def drain(self) -> None:
        """Close, and wait for the work under way, so that the numbers below are final."""

    def metrics(self) -> dict[str, float]:
        """Further keys for a row of metrics.jsonl."""

    def amend_metrics(self) -> None:
        """Bring those keys up to date in the file's last row."""

    def result(self) -> JsonObject:
        """Further keys for the stage's result."""

    def report(self, epoch: int | None = None) -> JsonObject:
        """Further sections for report.json: of one epoch, or of the whole run."""

    def epochs(self) -> set[int]:
        """Those to which something was charged."""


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


@dataclass(frozen=True)
class CardSection:
    title: str
    text: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Plugin(ABC):
    """An instance is made from the plug-in's settings. The static methods read what stages have stored."""

    name: ClassVar[str]
    """The field of `--env` that holds its settings, and so turns it on."""
    max_turns: int
    reward_weights: dict[str, float]

    @abstractmethod
    def __init__(self, settings: Any) -> None: ...

    @abstractmethod
    def wrap(self, task: Env, resources: Resources | None) -> Env:
        """Its environment, in which `task` scores single answers."""

    @abstractmethod
    def opening(self, problem: Problem) -> list[Message]:
        """How that environment starts an episode. It needs no resources."""

    @staticmethod
    def baseline_label(name: str) -> str | None:
        """The name in words, if this is one of its own naive baselines."""
        return None

    @staticmethod
    def copied_result(result: JsonObject, folder: Path) -> JsonObject:
        """The keys that change when a stage copies another's result to `folder`."""
        return {}

    @staticmethod
    def evaluation_warnings(result: JsonObject, policy: str) -> list[str]:
        return []

    @staticmethod
    def card_notes(results: Results) -> list[str]:
        """What a reader of the model card must see first."""
        return []

    @staticmethod
    def card_sections(results: Results) -> list[CardSection]:
        return []
