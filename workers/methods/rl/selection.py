"""Which of the sampled groups make up a step's batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from workers.methods.rl.advantages import group_advantages
from workers.sampling.rollout import Episode


@dataclass(frozen=True)
class Group:
    environment: str
    episodes: list[Episode]

    @property
    def rewards(self) -> list[float]:
        return [episode.reward.value for episode in self.episodes if episode.reward.value is not None]

    @property
    def policy_version(self) -> int:
        return min(episode.policy_version for episode in self.episodes)


@dataclass(frozen=True)
class Selection:
    batch: list[Group]
    spare: list[Group]
    """Left over, and fresh enough for the next step."""
    stale: list[Group]
    """Left over, and too old for it."""
    flat: list[Group]
    """Left over, with nothing to learn from."""


def select(groups: Sequence[Group], size: int, oldest_next: int) -> Selection:
    """Groups whose rewards differ go first, in the order given. The next step takes versions from `oldest_next` on."""
    teaches = [any(group_advantages(group.rewards)) for group in groups]
    ranked = sorted(range(len(groups)), key=lambda at: not teaches[at])
    left = [groups[at] for at in ranked[size:] if teaches[at]]
    return Selection(
        batch=[groups[at] for at in sorted(ranked[:size])],
        spare=[group for group in left if group.policy_version >= oldest_next],
        stale=[group for group in left if group.policy_version < oldest_next],
        flat=[groups[at] for at in ranked[size:] if not teaches[at]],
    )
