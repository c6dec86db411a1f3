"""`task.environment={verifiers: owner/name}`."""

import re
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PositiveInt, field_serializer, model_validator

from workers.data.problem import Problem
from workers.envs.episode_settings import EpisodeOptions
from workers.envs.session import SessionFactory
from workers.stage.settings import Options


class VerifiersOptions(Options):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    verifiers: Annotated[str, Field(pattern=r"^([\w.-]+/)?[A-Za-z][\w-]*$")]
    """The installed environment, as owner/name or name."""
    version: str | None = None
    """The version that must be installed. Unset, any."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Settings of its taskset, and of the environment itself, such as `agent`."""
    python: str | None = None
    """The interpreter that has verifiers and the environment. Unset, the stage's own."""
    tasks: PositiveInt | None = None
    """Take only its first so many tasks. Unset, all, or 4096 of an endless taskset."""
    allow_host_code: bool = False
    """Let its harness and its tasks run commands, and so the model's code, on this machine."""
    secrets: list[str] = Field(default_factory=list)
    """The variables with keys or tokens that it may see, beside those that `args` name."""

    @model_validator(mode="before")
    @classmethod
    def _name_may_have_the_version(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "@" not in str(given.get("verifiers")):
            return given
        name, _, version = given["verifiers"].partition("@")
        if str(given.get("version") or version) != version:
            raise ValueError(f"{given['verifiers']} and version: {given['version']} disagree. Keep one")
        return given | {"verifiers": name, "version": version}

    @field_serializer("args", when_used="json")
    def _hide_addresses(self, args: dict[str, Any]) -> Any:
        return hide_services(args)

    def factory(self, episodes: EpisodeOptions) -> SessionFactory:
        from workers.envs.verifiers.sessions import VerifiersSessions

        return VerifiersSessions(self)

    def problems(self) -> list[Problem]:
        """Its tasks, in the taskset's order."""
        from workers.envs.verifiers.sessions import problems_of

        return problems_of(self)


def hide_services(value: Any, name: str = "") -> Any:
    """Does for untyped settings what `Address` does for a field. Only a URL with a port can be a service's."""
    if isinstance(value, dict):
        return {key: hide_services(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [hide_services(item) for item in value]
    is_address = name in ("url", "base_url", "openenv") and re.match(r"http://[^/]+:\d+(/|$)", str(value))
    return "(address)" if is_address else value
