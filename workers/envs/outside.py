"""`task.environment`: an environment that was written for another framework."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from workers.envs.openenv.settings import OpenEnvOptions
from workers.envs.verifiers.settings import VerifiersOptions


def _of_its_kind(given: Any) -> OpenEnvOptions | VerifiersOptions:
    """A tagged union would put its tag in the name of a faulty setting."""
    fields = given if isinstance(given, dict) else getattr(given, "__dict__", {})
    if ("openenv" in fields) == ("verifiers" in fields):
        raise ValueError("expected {openenv: URL} or {verifiers: owner/name}")
    return OpenEnvOptions.model_validate(given) if "openenv" in fields else VerifiersOptions.model_validate(given)


OutsideEnvironment = Annotated[OpenEnvOptions | VerifiersOptions, BeforeValidator(_of_its_kind)]
"""Each has `factory(episodes)`, which gives its `SessionFactory`."""
