"""The limits of episodes that have tools or an outside environment."""

from pydantic import PositiveFloat, PositiveInt

from workers.data.problem import Problem
from workers.envs.answers import Rule
from workers.envs.env import Reward
from workers.stage.errors import StageError
from workers.stage.settings import Options

ENVIRONMENT = "environment"
"""The part of a rubric that is the environment's own reward."""


class EpisodeOptions(Options):
    max_turns: PositiveInt = 16
    """The most replies in an episode."""
    timeout: PositiveFloat = 600
    """The most seconds that an episode may spend in its environment. One that takes longer is unscored."""
    tool_timeout: PositiveFloat = 60
    """The most seconds for one call of a tool. The model is told of one that takes longer."""
    max_open: PositiveInt = 256
    """The most episodes that are open at once, in each process."""
    lockstep: bool = False
    """Sample each turn only once all episodes are ready for it, so that a CPU run is the same bit for bit."""


class EnvironmentReward(Rule):
    """Only a name in the rubric: the score comes from the episode's session."""

    @property
    def judges(self) -> bool:
        return False

    def score(self, problem: Problem, reply: str) -> Reward:
        raise StageError("the reward 'environment' is earned by playing an episode, and cannot score a reply alone")
