"""A worker's endpoint, and how patiently endpoints are called."""

import re
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from workers.stage.settings import Options

STAND_IN = "stand-in"
"""The provider of every stand-in."""


class Worker(Options):
    model: str
    provider: str
    """A name, for reports."""
    base_url: str
    api_key_env: str | None = None
    """The name of the variable that holds its key. None for a server that wants no key."""
    price_in: NonNegativeFloat
    """Dollars for a million tokens."""
    price_out: NonNegativeFloat
    about: str | None = None
    """What the policy is told of it."""
    max_tokens: PositiveInt = 512
    request: dict[str, Any] = Field(default_factory=dict)
    """Further fields of each request, such as temperature."""

    # Neither message repeats the value, which may be a key that was put in the wrong place.
    @field_validator("base_url")
    @classmethod
    def _is_a_plain_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("is not a URL. Write it as https://HOST/v1")
        if "@" in parts.netloc or parts.query:
            raise ValueError("is stored, so it may hold no password or query. Name a key's variable in api_key_env")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _names_a_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("must be the name of an environment variable, such as MY_API_KEY, and never the key")
        return name

    @field_validator("request")
    @classmethod
    def _leaves_ours_alone(cls, request: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted({"model", "messages", "stream", "max_tokens"}.intersection(request)):
            raise ValueError(f"the stage sets {taken[0]} itself. Leave it out")
        return request

    def cost_usd(self, in_tok: int, out_tok: int) -> float:
        return (in_tok * self.price_in + out_tok * self.price_out) / 1e6


class ApiOptions(Options):
    concurrency: PositiveInt = 8
    """The most calls to one worker at once, in one process."""
    timeout: PositiveFloat = 60
    """Seconds that one try may take."""
    retries: NonNegativeInt = 3
    """Further tries after a 429, a 5xx, a timeout or a lost connection."""
