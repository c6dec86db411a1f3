"""Refuses Hydra's Slurm launcher, with the counterpart of each of its settings.

It makes a job of each trial. Here one job runs them all, so the same figures would quietly mean something else.
"""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.plan.config_files import ConfigFiles
from orchestrator.plan.overrides import Override, dotted

_LAUNCHER, _PREFIX = "submitit_slurm", "hydra.launcher."
_ADVICE = (
    "take out Hydra's launcher, and write cluster=slurm. That submits one job for the whole sweep, not one for each "
    "trial, so size it for the trials that should run at once, and give each stage its `resources`."
)
_SETTINGS = {
    **{name: f"{name}={{}}" for name in ("partition", "account", "nodes", "gpus_per_node")},
    "timeout_min": "time={}m",
    "cpus_per_task": "cpus_per_node={}",
    "gpus_per_task": "gpus_per_node={}",
    "mem_gb": "memory={}G",
    "signal_delay_s": "lead={}s",
    "name": "options.job-name={}",
}
_OPTIONS = ("qos", "comment", "constraint", "exclude", "gres", "cpus_per_gpu", "mem_per_gpu", "mem_per_cpu")
_OTHERS = {
    "tasks_per_node": "none: a stage starts its own processes, on stages.NAME.resources.gpus and nodes",
    "array_parallelism": "none: as many stages run at once as fit in the job",
    "max_num_timeout": "none: the job requeues itself for as long as it makes progress",
    "submitit_folder": "root=FOLDER",
    "stderr_to_stdout": "none: each stage has one log, with both",
    "setup": "none: run those commands before the launch, since the job gets its environment",
}


def refuse_submitit(overrides: list[Override], files: ConfigFiles) -> None:
    given = {
        key: value
        for override in overrides
        for key, value in dotted({override.key: list(override.values) if override.is_axis else override.value})
    }
    places = [o.source for o in overrides if o.key == "hydra/launcher" and "slurm" in str(o.values)]
    places += filter(_is_submitits, given)
    for name, (config, _) in files.loaded.items():
        own = dict(dotted({"hydra": config.get("hydra")}))
        given = own | given
        if any(_LAUNCHER in str(entry) and "hydra/launcher" in str(entry) for entry in _defaults(config)):
            places.append(f"{files.describe(name)}: hydra/launcher: {_LAUNCHER}")
        places += (f"{files.describe(name)}: {key}" for key in own if _is_submitits(key))
    if places:
        raise UsageError("\n".join([f"{places[0]}: {_ADVICE}", *_counterparts(given)]))


def _is_submitits(key: str) -> bool:
    return key.startswith(_PREFIX) and _counterpart(key.removeprefix(_PREFIX), "") is not None


def _defaults(config: dict[str, Any]) -> list[Any]:
    return entries if isinstance(entries := config.get("defaults"), list) else []


def _counterparts(given: dict[str, Any]) -> Iterator[str]:
    for key, value in given.items():
        if key.startswith(_PREFIX) and value not in (None, {}):
            text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            yield f"    {key}: {_counterpart(key.removeprefix(_PREFIX), text) or 'none'}"


def _counterpart(name: str, value: str) -> str | None:
    if (option := name.removeprefix("additional_parameters.")) != name or name in _OPTIONS:
        return _as_typed(f"options.{option.replace('_', '-')}={{}}", value)
    return _as_typed(_SETTINGS[name], value) if name in _SETTINGS else _OTHERS.get(name)


def _as_typed(template: str, value: str) -> str:
    """For a shell. To Hydra, a bare comma would make an axis."""
    key, _, form = template.partition("=")
    text = form.format(value)
    is_split = "," in text and not text.startswith(("[", "{"))
    return shlex.quote(f"cluster.slurm.{key}={json.dumps(text, ensure_ascii=False) if is_split else text}")
