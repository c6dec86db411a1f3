"""Builds the environment that a task's settings describe."""

from workers.command import StageError
from workers.envs.env import Env
from workers.envs.rubric import RubricEnv, RubricPart, Scorer, rule_scorer
from workers.envs.rules import RULES
from workers.envs.settings import EnvSettings, Part


def load_env(settings: EnvSettings) -> Env:
    if settings.reward is None:
        raise StageError("the task has no reward. Set one (task.reward=exact), or use training_mode=sft-baseline")
    check = _scorer(settings.check) if settings.check else None
    weights = settings.weights()
    parts = [
        RubricPart(name, _scorer(part), weights[name], part.optional, built_in=part.use in RULES)
        for name, part in settings.reward.items()
    ]
    return RubricEnv(parts, check)


def _scorer(part: Part) -> Scorer:
    return rule_scorer(RULES[part.use](**part.args))
