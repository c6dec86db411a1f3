"""`task.environment={openenv: URL}`."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, PositiveFloat, field_validator

from workers.envs.episode_settings import EpisodeOptions
from workers.envs.session import SessionFactory
from workers.envs.user_code import check_reference
from workers.stage.settings import Address, Options

ACTION_FORMS = ("auto", "text", "json", "tool")


class OpenEnvOptions(Options):
    openenv: Address
    """The server's URL."""
    version: Annotated[str, BeforeValidator(str)] | None = None
    """Any label. Change it when a server that you started has changed, so that what used the old one runs again."""
    action: str = "auto"
    """How a reply becomes an action: auto, text, json, tool, or `file.py:name`."""
    observation: Annotated[list[str], Field(min_length=1)] | str | None = None
    """What the model is shown: these fields, or the text that `file.py:name` makes. Unset, all but metadata."""
    invalid_reward: float | None = None
    """What each invalid action adds to the reward. Unset, nothing."""
    max_wait: PositiveFloat = 3600
    """The most seconds for which the server may be full of others' sessions."""

    @field_validator("openenv")
    @classmethod
    def _is_a_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https", "ws", "wss") or not parts.hostname:
            raise ValueError(f"{url!r} is no server's URL. Write it as http://127.0.0.1:8000, or ${{service:NAME}}")
        _ = parts.port  # It raises for one that is no number.
        if parts.username or parts.query or parts.fragment:
            raise ValueError("the URL may have a host, a port and a path, and no user, ? or #")
        return url

    @field_validator("action")
    @classmethod
    def _is_a_form_or_a_function(cls, action: str) -> str:
        if ":" in action:
            check_reference(action)
        elif action not in ACTION_FORMS:
            raise ValueError(f"{action!r} is not one of {', '.join(ACTION_FORMS)}, or a function as hooks.py:NAME")
        return action

    @field_validator("observation")
    @classmethod
    def _names_fields_or_a_function(cls, shown: list[str] | str | None) -> list[str] | str | None:
        if not isinstance(shown, str):
            return shown
        if shown.endswith(".py"):
            raise ValueError(f"name the function too: {shown}:NAME")
        if ":" not in shown:
            return [shown]
        check_reference(shown)
        return shown

    def factory(self, episodes: EpisodeOptions) -> SessionFactory:
        from workers.envs.openenv.session import OpenEnvFactory

        return OpenEnvFactory(self, episodes)
