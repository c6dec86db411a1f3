"""What `plan` learns of an environment by loading it, without its tasks: its faults, and the files to key on."""

import atexit
from collections.abc import Iterator

from pydantic import BaseModel

from workers.envs.verifiers.process import Bridge
from workers.envs.verifiers.settings import VerifiersOptions
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

_bridges: dict[tuple[str | None, ...], Bridge] = {}
_described: dict[str, JsonObject | StageError] = {}


def environment_findings(settings: BaseModel) -> Iterator[JsonObject]:
    """A check command's findings about the verifiers environments in a stage's settings."""
    task = getattr(getattr(settings, "env", None), "environment", None)
    for place, options in _environments(settings, "", getattr(task, "python", None)):
        if isinstance(description := _description(options), StageError):
            yield {"argument": place, "message": str(description)}
        else:
            yield {"inputs": description["files"]}
            yield from ({"notice": f"{options.verifiers}: {note}."} for note in description["notes"])


def _environments(value: object, place: str, python: str | None) -> Iterator[tuple[str, VerifiersOptions]]:
    """An entry of `rl.environments` has its environment as a plain mapping, which takes the task's `python`."""
    if isinstance(value, VerifiersOptions):
        yield place, value
    elif isinstance(value, dict) and place.endswith(".args.environment") and "verifiers" in value:
        yield place, VerifiersOptions.model_validate({"python": python} | value)
    elif isinstance(value, BaseModel | dict):
        for name, item in dict(value).items():
            yield from _environments(item, f"{place}.{name}".lstrip("."), python)


def _description(options: VerifiersOptions) -> JsonObject | StageError:
    """A sweep over `args` starts one process, and not one for each value."""
    if (key := repr(options)) not in _described:
        try:
            if (interpreter := (options.python, *options.secrets)) not in _bridges:
                _bridges[interpreter] = Bridge(options)
            _described[key] = _bridges[interpreter].describe(options)
        except StageError as error:
            _described[key] = error
    return _described[key]


@atexit.register
def close_bridges() -> None:
    while _bridges:
        _bridges.popitem()[1].close()
