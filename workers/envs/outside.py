"""`task.environment`: an environment that was written for another framework."""

from typing import Annotated, Any

from pydantic import Discriminator, Tag

from workers.envs.openenv.settings import OpenEnvOptions
from workers.envs.verifiers.settings import VerifiersOptions


def _kind(given: Any) -> str | None:
    fields = given if isinstance(given, dict) else getattr(given, "__dict__", {})
    return next((kind for kind in ("openenv", "verifiers") if kind in fields), None)


OutsideEnvironment = Annotated[
    Annotated[OpenEnvOptions, Tag("openenv")] | Annotated[VerifiersOptions, Tag("verifiers")],
    Discriminator(
        _kind,
        custom_error_type="environment",
        custom_error_message="expected {openenv: URL} or {verifiers: owner/name}",
    ),
]
"""Each has `factory(episodes)`, which gives its `SessionFactory`."""
