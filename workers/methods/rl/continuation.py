"""Reopens the folder of a shorter RL run, before anything that can fail."""

from workers.envs.registry import Resources
from workers.methods.rl.settings import RlSettings
from workers.training.continuation import reopen


def reopen_if_limit_raised(settings: RlSettings, resources: Resources) -> None:
    reopen(settings)
