"""The built-in values of `rl.filter`."""

from workers.methods.rl.advantages import group_advantages
from workers.methods.rl.algorithm import Group


def none(group: Group) -> bool:
    return True


def rewards_differ(group: Group) -> bool:
    return any(group_advantages(group.rewards))


def not_all_right(group: Group) -> bool:
    """It keeps the groups that all fail, from which a teacher or a step-level advantage can still learn."""
    return not all(episode.reward.is_right for episode in group.episodes)
