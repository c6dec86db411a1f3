"""Builds the environment that a task's settings describe."""

from collections.abc import Callable
from typing import Any

from workers.data.problem import Message, Problem
from workers.envs.env import Env, Scorer
from workers.envs.registry import Resources
from workers.envs.rubric import Check, RubricEnv, RubricPart, by_answers, by_reward, by_scorer
from workers.envs.settings import RULES, EnvSettings, Part
from workers.envs.user_code import explain, load_reference
from workers.envs.user_rewards import FunctionScorer, GuardedEnv
from workers.stage.errors import StageError


def load_env(settings: EnvSettings, resources: Resources | None = None) -> Env:
    """Only a task with a plug-in needs `resources`."""
    env, plugin = _task_env(settings), settings.plugin
    if plugin is None:
        return env
    if isinstance(env, GuardedEnv):
        raise StageError(
            f"the {plugin.name} needs a task.reward that judges one answer, and this one is an Env of its own"
        )
    return plugin.wrap(env, resources)


def load_opening(settings: EnvSettings) -> Callable[[Problem], list[Message]]:
    """How episodes start, for a stage that plays none of them further."""
    if plugin := settings.plugin:
        return plugin.opening
    return _task_env(settings).start if settings.reward else lambda problem: problem.messages


def _task_env(settings: EnvSettings) -> Env:
    if settings.reward is None:
        raise StageError("the task has no reward. Set one (task.reward=exact), or use training_mode=sft-baseline")
    weights, check = settings.weights(), _check(settings)
    built = {name: _build(part) for name, part in settings.reward.items()}
    parts = []
    for name, scorer in built.items():
        if isinstance(scorer, Env):
            if len(built) > 1:
                raise StageError(
                    f"{settings.reward[name].use} is an Env, which is a whole reward and not a part of one"
                )
            return GuardedEnv(scorer, weights[name], check)
        parts.append(RubricPart(name, scorer, weights[name], settings.reward[name].optional))
    return RubricEnv(parts, check)


def _check(settings: EnvSettings) -> Check:
    if settings.check is not None and settings.check.use == "reward":
        return by_reward
    judges = (part for part in (settings.reward or {}).values() if part.use in RULES)
    part = settings.check or next((part for part in judges if RULES[part.use](**part.args).judges), None)
    if part is None:
        return by_answers
    if isinstance(scorer := _build(part), Env):
        raise StageError(f"task.check is a rule or a function, and {part.use} is an Env")
    return by_scorer(scorer)


def _build(part: Part) -> Scorer | Env:
    if part.use in RULES:
        return RULES[part.use](**part.args)
    target: Any = load_reference(part.use)
    args = part.args
    if isinstance(target, type):
        try:
            target, args = target(**args), {}
        except Exception as error:
            raise StageError(f"cannot create {part.use}: {explain(error)}") from None
    if isinstance(target, Env):
        return target
    if not callable(target):
        raise StageError(f"{part.use} is neither a function nor a subclass of workers.envs.env.Env")
    return FunctionScorer(part.use, target, args, part.conversational)
