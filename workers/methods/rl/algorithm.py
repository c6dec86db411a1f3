"""What the functions of `rl.loss`, `rl.advantage` and `rl.filter` are given and return. These names are public."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from workers.sampling.episode import Episode, Turn

if TYPE_CHECKING:  # `plan` checks the settings without it.
    from torch import Tensor

__all__ = ["Advantage", "AdvantageFunction", "Episode", "FilterFunction", "Group", "LossFunction", "Tokens", "Turn"]


@dataclass(frozen=True)
class Group:
    """The episodes of one problem. An advantage or a filter gets those that were scored, and at least one."""

    environment: str
    """Its name in `rl.environments`."""
    episodes: list[Episode]

    @property
    def rewards(self) -> list[float]:
        return [episode.reward.value for episode in self.episodes if episode.reward.value is not None]

    @property
    def policy_version(self) -> int:
        return min(episode.policy_version for episode in self.episodes)


class Tokens(Protocol):
    """The tokens that the policy sampled in an episode. Each tensor has an entry for each, on the model's device.

    A built-in loss gets many episodes end to end, and so reduces only through `episode_mean`.
    """

    @property
    def logprobs(self) -> "Tensor":
        """Under the policy as it is now. The gradient flows through these alone."""

    @property
    def old_logprobs(self) -> "Tensor":
        """What a ratio is taken against: the sampler's, or with `importance_cap` the trainer's as the step began."""

    @property
    def sampled_logprobs(self) -> "Tensor":
        """The sampler's."""

    @property
    def reference_logprobs(self) -> "Tensor":
        """Under the policy that RL started from. It needs `kl_weight`."""

    @property
    def teacher_logprobs(self) -> "Tensor":
        """The teacher's, or the sampler's where it scored none. It needs `teacher` or `teacher_context`."""

    @property
    def advantages(self) -> "Tensor":
        """Times `reward_weight`, and with the KL penalties that the loss does not apply itself."""

    @property
    def lengths(self) -> "Tensor":
        """The number of these tokens in the token's episode."""

    @property
    def mean_length(self) -> float:
        """The mean of that number over all the episodes of the update."""

    def episode_mean(self, values: "Tensor") -> "Tensor":
        """For each token, the mean of `values` over its episode."""

    def record(self, name: str, values: "Tensor") -> None:
        """Log the mean of all the values that the step records under this name, as `loss/NAME`."""


Advantage = float | Sequence[float | Sequence[float]]
"""Of an episode: a number, or a list with an entry for each turn, which is a number or one for each of its tokens."""

# A function's further parameters are filled by name, from `rl.loss_args` and its like, and from some settings.
LossFunction = Callable[[Tokens], "Tensor"]
"""Returns a loss for each token, to be averaged over the update's tokens, or a scalar, averaged over its episodes."""
AdvantageFunction = Callable[[Group], Sequence[Advantage]]
"""Returns an advantage for each episode."""
FilterFunction = Callable[[Group], bool]
"""Returns whether the group is trained on."""
