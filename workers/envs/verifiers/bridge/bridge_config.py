"""Finds the installed environment, and configures it from the user's `args`."""

# mypy: disable-error-code="import-not-found"

import copy
import importlib.metadata
import sys
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from bridge_safety import keep_local
from pydantic import ValidationError
from verifiers.v1.utils.compile import validate_pairing

Json = dict[str, Any]


def load(verifiers: str, version: str | None, args: Json, allow_host_code: bool) -> tuple[Any, str, Json]:
    """The environment, the name of the agent that the policy plays, and a description."""
    description = _installed(verifiers, version)
    named = _nested(verifiers, args)
    try:
        config = vf.resolve_env_config(copy.deepcopy(named))
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"args.{'.'.join(map(str, fault['loc'])).removeprefix('taskset.')}: {fault['msg']}") from None
    seat = _policy_seat(config)
    config, notes = keep_local(config, named, allow_host_code)
    agent = getattr(config, seat)
    if ignored := _not_honoured(config, agent):
        notes.append(f"the stage decides how replies are sampled and retries nothing, so it ignores {ignored}")
    unlimited = agent.model_copy(update={"sampling": None, "max_input_tokens": None, "max_total_tokens": None})
    env = vf.load_environment(config.model_copy(update={seat: unlimited}))
    validate_pairing(vf.load_harness(agent.harness), env.taskset.task_type(), agent.runtime)
    return env, seat, description | {"notes": notes}


def _installed(name: str, wanted: str | None) -> Json:
    package = name.rpartition("/")[2]
    try:
        module = vf.import_taskset(name)
    except ModuleNotFoundError as error:
        cause: Any = error.__cause__ or error
        if cause.name != package.replace("-", "_").lower():
            raise ValueError(f"it cannot be imported with verifiers 0.4 in {sys.executable}: {cause}") from None
        raise ValueError(f"it is not installed. Install it with `{sys.executable} -m pip install`") from None
    if hasattr(module, "load_environment") and not any(
        isinstance(each, type) and issubclass(each, vf.Taskset) for each in vars(module).values()
    ):
        raise ValueError(
            "it has the `load_environment` of verifiers 0.3, which 0.4 dropped. Install a release of it that exports a "
            "Taskset"
        )
    distribution = _distribution(module.__name__.partition(".")[0])
    version = distribution and distribution.version
    if wanted is not None and version != wanted:
        raise ValueError(
            f"version is {wanted}, and {sys.executable} has {version or 'a copy with no version'}. "
            "Install that version, or change the setting"
        )
    # An editable install lists none of its code, and any other may have modules and data beside the environment's own.
    code = [Path(path).absolute() for path in getattr(module, "__path__", None) or [module.__file__]]
    listed = (
        Path(str(file.locate())).absolute() for file in (distribution and distribution.files) or () if _counts(file)
    )
    beside = sorted(path for path in listed if path.is_file() and not any(map(path.is_relative_to, code)))
    return {"version": version, "files": list(map(str, (*code, *beside)))}


def _counts(file: importlib.metadata.PackagePath) -> bool:
    """Not what the installer writes, which differs from one install to the next."""
    is_record = file.parts[0].endswith((".dist-info", ".egg-info"))
    return file.name == "METADATA" if is_record else file.suffix != ".pyc" and file.parts[0] != ".."


def _distribution(module: str) -> importlib.metadata.Distribution | None:
    try:
        return importlib.metadata.distribution(module)
    except importlib.metadata.PackageNotFoundError:
        owners = importlib.metadata.packages_distributions().get(module)
        return importlib.metadata.distribution(owners[0]) if owners else None


def _nested(name: str, args: Json) -> Json:
    """`args` as verifiers' own `[env]` table, in which the taskset's settings are a level down."""
    of_taskset = vf.taskset_config_type(name).model_fields.keys() - {"id"}
    of_env = vf.env_config_type(name, args.get("id", "")).model_fields.keys()
    if unknown := args.keys() - of_taskset - of_env:
        raise ValueError(f"args has no {min(unknown)!r}. It takes {', '.join(sorted(of_taskset | of_env))}")
    taskset = {key: value for key, value in args.items() if key in of_taskset} | (args.get("taskset") or {})
    return {key: value for key, value in args.items() if key not in of_taskset} | {"taskset": taskset | {"id": name}}


def _policy_seat(config: Any) -> str:
    seats: list[str] = [name for name, value in config if isinstance(value, vf.AgentConfig) and value.client is None]
    if len(seats) != 1:
        raise ValueError(
            f"the policy plays exactly one agent, and here it would play {' and '.join(seats) or 'none'}. Give each "
            "other agent a model of its own, as in args: {NAME: {model: MODEL, client: {base_url: URL}}}"
        )
    return seats[0]


def _not_honoured(config: Any, agent: Any) -> str:
    given = (agent.sampling.model_dump() if agent.sampling else {}) | {
        name: getattr(agent, name) for name in ("model", "max_input_tokens", "max_total_tokens")
    }
    given["retries"] = config.retries.max_retries or len(config.retries.rules) or None
    return ", ".join(f"{name}={value}" for name, value in given.items() if value is not None)
