"""The `args` of a Hydra stage in a config. Each name there is a whole key of the app, such as `+model.depth`."""

from typing import Any

from orchestrator.errors import UsageError
from orchestrator.plan.config_files import Config


def is_app(stage: Any) -> bool:
    return isinstance(stage, dict) and stage.get("hydra") is True


def split_key(config: Any, key: str) -> tuple[str, str] | None:
    """The stage and the app's key, if the key is `stages.STAGE.args.KEY` of a Hydra stage."""
    if not key.startswith("stages.") or not isinstance(config, dict) or not isinstance(config.get("stages"), dict):
        return None
    match key.split(".", 3):
        case [_, stage, "args", name] if is_app(config["stages"].get(stage)):
            return stage, name
    return None


def name_in(args: Any, key: str) -> str | None:
    """The key as `args` has it, with any `+` or `~`."""
    names = args if isinstance(args, dict) else ()
    return next((name for name in names if str(name).lstrip("+~") == key.lstrip("+~")), None)


def with_flat_arguments(config: Config) -> Config:
    """So that `model: {depth: 3}` is replaced by `model.depth=4`, and outlives `model=resnet`."""
    stages = config["stages"]
    flat = {
        n: s | {"args": _flat(s["args"])} for n, s in stages.items() if is_app(s) and isinstance(s.get("args"), dict)
    }
    return {**config, "stages": stages | flat} if flat else config


def with_argument(config: Config, stage: str, name: str, value: Any) -> Config:
    """The config with that override set in the stage. A name that was there with a `+` keeps it."""
    args = dict(_arguments(config, stage))
    for new, item in _flat({name: value}).items():
        if (old := name_in(args, new)) is not None:
            del args[old]
        args[old if old and old.startswith("+") and new[0] not in "+~" else new] = item
    return _with_arguments(config, stage, args)


def without_argument(config: Config, stage: str, name: str) -> Config:
    args = _arguments(config, stage)
    if (old := name_in(args, name)) is None:
        raise UsageError(f"stages.{stage}.args has no {name!r} to take out.")
    return _with_arguments(config, stage, {key: value for key, value in args.items() if key != old})


def _arguments(config: Config, stage: str) -> Config:
    args = config["stages"][stage].get("args") or {}
    if not isinstance(args, dict):
        raise UsageError(f"stages.{stage}.args: expected a mapping of overrides. A whole section goes in `settings`.")
    return args


def _with_arguments(config: Config, stage: str, args: Config) -> Config:
    return {**config, "stages": {**config["stages"], stage: {**config["stages"][stage], "args": args}}}


def _flat(args: Config, prefix: str = "") -> Config:
    flat: Config = {}
    for name, value in args.items():
        is_section = isinstance(value, dict) and value and not str(name).startswith(("+", "~"))
        # A `+` belongs at the front of the whole key.
        signs = str(name)[: len(str(name)) - len(bare := str(name).lstrip("+~"))]
        flat |= _flat(value, f"{prefix}{name}.") if is_section else {f"{signs}{prefix}{bare}": value}
    return flat
