"""Replaces verifiers' hosted defaults. What leaves this machine or runs commands needs the user's word."""

# mypy: disable-error-code="import-not-found"

import inspect
from collections.abc import Iterator
from typing import Any, get_args

import verifiers.v1 as vf
from pydantic import BaseModel
from verifiers.v1.utils.loaders import plugged_fn

Json = dict[str, Any]
_RUNTIMES = get_args(get_args(vf.RuntimeConfig)[0])
_CHAT = "bridge_harness"


def keep_local(config: Any, named: Json, allow_host_code: bool) -> tuple[Any, list[str]]:
    """The config to run, and notes on what was replaced. `named` is the part of it that the user wrote."""
    agents = {name: value for name, value in config if isinstance(value, vf.AgentConfig)}
    bundled = vf.default_agent_harness(config.taskset.id)
    is_plain = bundled.id != config.taskset.id
    notes, task = [], vf.task_type(config.taskset.id)
    for name, agent in agents.items():
        runtime = agent.runtime if "runtime" in agent.model_fields_set else vf.SubprocessConfig()
        if agent.harness is None and is_plain:
            notes.append(f"{name} has only the environment's own tools, and not verifiers' default bash harness")
        harness = agent.harness or (vf.harness_config_type("null")(id="null") if is_plain else bundled)
        if isinstance(runtime, vf.SubprocessConfig):
            if not allow_host_code:
                _refuse_commands(name, harness, task, config.taskset.task)
            # verifiers' own chat loop installs packages, and starts an interpreter for each turn.
            if harness.id == "null":
                harness = vf.HarnessConfig(**harness.model_dump() | {"id": _CHAT})
        agents[name] = agent.model_copy(update={"runtime": runtime, "harness": harness})
    config = config.model_copy(update=agents)

    outside = list(_outside(config, named, ""))
    if unnamed := [place for place, _, is_named in outside if not is_named]:
        raise ValueError(
            f"by default it would use a sandbox or server for {unnamed[0].removeprefix('taskset.')}. "
            "Name in args the one that you want"
        )
    taskset = vf.load_taskset(config.taskset)
    for toolset in (*task.toolsets(config.taskset.task), *taskset.toolsets(config.taskset)):
        for _, used, _ in _outside(toolset.config, None, ""):
            if used not in [allowed for _, allowed, _ in outside]:
                raise ValueError(f"its code puts the tools {type(toolset).__name__} in {used}, which args cannot name")
    return config, notes


def _refuse_commands(seat: str, harness: Any, task: Any, task_config: Any) -> None:
    if vf.load_harness(harness).EXECUTES_CODE:
        cause = f"the harness {harness.id} installs a program and runs the model's commands"
    elif hooks := _hooks_with_a_runtime(task, task_config):
        cause = (
            f"{task.__name__}.{hooks[0]} takes a `runtime`, in which it may install packages or run the model's code"
        )
    else:
        return
    raise ValueError(
        f"{cause}, and nothing would isolate that from this machine. Name a container, as in "
        f"args: {{{seat}: {{runtime: {{type: docker}}}}}}, or set allow_host_code: true"
    )


def _hooks_with_a_runtime(task: Any, config: Any) -> list[str]:
    hooks = {
        name: function
        for name, function in inspect.getmembers(task, inspect.isfunction)
        if hasattr(function, "reward")
        or hasattr(function, "metric")
        or (name in ("setup", "finalize", "score") and function is not getattr(vf.Task, name))
    }
    hooks |= {name: plugged_fn(spec.fn) for name, spec in (config.rewards | config.metrics).items() if spec.fn}
    return [name for name, function in hooks.items() if "runtime" in inspect.signature(function).parameters]


def _outside(value: Any, named: Any, place: str) -> Iterator[tuple[str, str, bool]]:
    """Each sandbox and server in a config: its setting, its kind or URL, and whether the user wrote that setting."""
    field = None
    if isinstance(value, _RUNTIMES) and not isinstance(value, vf.SubprocessConfig):
        field = "type"
    elif isinstance(value, vf.BaseClientConfig):
        field = "base_url"
    elif isinstance(value, vf.ToolsetConfig | vf.SharedToolsetConfig) and value.url:
        field = "url"
    given = dict(enumerate(named)) if isinstance(named, list) else named if isinstance(named, dict) else {}
    if field:
        yield f"{place}{field}", getattr(value, field), field in given
    if isinstance(value, BaseModel | dict | list):
        for name, item in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from _outside(item, given.get(name), f"{place}{name}.")
