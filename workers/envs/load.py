"""Builds the environment that a task's settings describe."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from workers.data.problem import Message, Problem
from workers.envs.agent import AgentEnv
from workers.envs.env import Env, Scorer
from workers.envs.episode_settings import ENVIRONMENT, EpisodeOptions
from workers.envs.judge.scorer import Judge
from workers.envs.judge.settings import JUDGE, JudgeSettings
from workers.envs.overlapping import OverlappingScorer, not_async
from workers.envs.registry import Resources
from workers.envs.rubric import Check, RubricEnv, RubricPart, by_answers, by_reward, by_scorer, by_short_answers
from workers.envs.session import SessionFactory
from workers.envs.settings import RULES, EnvSettings, Part
from workers.envs.tools.factory import load_tools
from workers.envs.user_code import explain, load_reference
from workers.envs.user_env import GuardedEnv, guarded
from workers.envs.user_rewards import FunctionScorer
from workers.stage.errors import StageError


def load_env(settings: EnvSettings, resources: Resources | None = None) -> Env:
    """Only a task with a plug-in or a judge needs `resources`."""
    if settings.has_sessions:
        return _agent_env(settings, resources)
    env, plugin = _task_env(settings, resources), settings.plugin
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
    if settings.has_sessions:
        return _session_factory(settings).whole_opening
    # It scores nothing, so it needs no judge's server or key.
    if not settings.reward or any(part.use == JUDGE for part in settings.reward.values()):
        return lambda problem: problem.messages
    return _task_env(settings.model_copy(update={"check": None}) if settings.judges else settings, None).start


def _session_factory(settings: EnvSettings) -> SessionFactory:
    episodes = settings.episodes or EpisodeOptions()
    if settings.environment:
        return settings.environment.factory(episodes)
    return load_tools(settings.tools or [], episodes)


def _agent_env(settings: EnvSettings, resources: Resources | None) -> AgentEnv:
    factory, parts = _session_factory(settings), dict(settings.reward or {})
    if factory.has_reward:
        parts.setdefault(ENVIRONMENT, Part(use=ENVIRONMENT))
    elif ENVIRONMENT in parts:
        raise StageError("the tools have no get_reward, so the task needs a reward of its own. Set task.reward=exact")
    for part in (*parts.values(), *filter(None, [settings.check])):
        if ":" in part.use and "environments" in _parameters_of(load_reference(part.use)).keys() - part.args.keys():
            raise StageError(f"{part.use} takes `environments`, which rewards are not given. Score in get_reward")
    if not isinstance(rubric := _task_env(settings.model_copy(update={"reward": parts}), resources), RubricEnv):
        raise StageError("task.reward is an Env, which answers the policy itself. Unset task.tools or task.environment")
    env = AgentEnv(factory, rubric, settings.episodes or EpisodeOptions())
    if resources:
        resources.at_exit(env.close)
    return env


def _parameters_of(target: Any) -> Mapping[str, inspect.Parameter]:
    function = target.__call__ if isinstance(target, type) else target
    return inspect.signature(function).parameters if callable(function) else {}


def _task_env(settings: EnvSettings, resources: Resources | None) -> Env:
    if settings.reward is None:
        raise StageError("the task has no reward. Set one (task.reward=exact), or use training_mode=sft-baseline")
    built = {name: _build(name, part, resources) for name, part in settings.reward.items()}
    weights, check = settings.weights(), _check(settings, resources)
    parts = []
    for name, scorer in built.items():
        if isinstance(scorer, Env):
            if len(built) > 1:
                raise StageError(
                    f"{settings.reward[name].use} is an Env, which is a whole reward and not a part of one"
                )
            return guarded(
                scorer, weights[name], check, lockstep=bool(settings.episodes and settings.episodes.lockstep)
            )
        overlaps = getattr(scorer, "overlaps", False)
        parts.append(RubricPart(name, scorer, weights[name], settings.reward[name].optional, overlaps))
    return RubricEnv(parts, check)


def _check(settings: EnvSettings, resources: Resources | None) -> Check:
    if settings.check is not None and settings.check.use == "reward":
        return by_reward
    rules = (part for part in (settings.reward or {}).values() if part.use in RULES)
    part = settings.check or next((part for part in rules if RULES[part.use](**part.args).judges), None)
    if part is None:
        if ENVIRONMENT in (settings.reward or {}):  # A row's answer may be the state to reach, and not a reply.
            return lambda _, rewards: list(rewards)
        return by_short_answers if settings.judges else by_answers
    if isinstance(scorer := _build("check", part, resources, is_check=True), Env):
        raise StageError(f"task.check is a rule or a function, and {part.use} is an Env")
    return by_scorer(scorer)


def _build(name: str, part: Part, resources: Resources | None, *, is_check: bool = False) -> Scorer | Env:
    if part.use == JUDGE:
        assert resources
        return Judge(name, JudgeSettings(**part.args), resources, part.concurrency, is_check=is_check)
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
        if part.concurrency:
            raise StageError(f"{not_async(part.use)}. An Env has its own attribute `concurrency`")
        return target
    if not callable(target):
        raise StageError(f"{part.use} is neither a function nor a subclass of workers.envs.env.Env")
    if part.concurrency:
        return OverlappingScorer(part.use, target, args, part.conversational, part.concurrency)
    return FunctionScorer(part.use, target, args, part.conversational)
