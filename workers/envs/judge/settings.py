"""A judge's settings, which are the `args` of its part."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from workers.envs.router.settings import KeyVariable, RequestFields, Worker, plain_url
from workers.stage.settings import Options

JUDGE = "judge"
# A mistyped path must not become the rubric.
_RUBRIC_FILE = re.compile(r".+\.(?:md|txt)|[\w.~/-]*[./][\w-]+", re.IGNORECASE | re.ASCII)


class JudgeSettings(Options):
    url: Annotated[str, AfterValidator(plain_url)]
    """Of an OpenAI-compatible server. One with no path gets /v1."""
    rubric: str
    """What earns a high score, or a text file that says so."""
    model: str | None = None
    """Unset, the one that the server lists."""
    scale: PositiveInt = 10
    """The judge scores from 0 to this, and the reward is that share."""
    pass_at: Annotated[float, Field(gt=0, le=1)] | None = None
    """From this reward on, it calls a reply correct. Unset, only a task's check gives such a verdict."""
    reference: bool = True
    """Show it the row's answer, or else the demonstrated reply."""
    provider: str = JUDGE
    api_key_env: KeyVariable | None = None
    price_in: NonNegativeFloat | None = None
    price_out: NonNegativeFloat | None = None
    max_tokens: PositiveInt = 1024
    request: RequestFields = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _takes_a_workers_spelling(cls, given: Any) -> Any:
        if isinstance(given, dict) and "base_url" in given:
            if "url" in given:
                raise ValueError("url and base_url are one setting. Give only one")
            return {"url" if name == "base_url" else name: value for name, value in given.items()}
        return given

    @field_validator("rubric")
    @classmethod
    def _is_text(cls, rubric: str) -> str:
        # With ${, it is a file that another stage will write. A Path would raise for a long text.
        if "${" not in rubric and (_RUBRIC_FILE.fullmatch(rubric) or os.path.isfile(rubric)):  # noqa: PTH113
            try:
                rubric = Path(rubric).expanduser().read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                advice = "If it is the rubric itself, end it with a full stop"
                raise ValueError(f"cannot read {rubric} as UTF-8 text: {error}. {advice}") from None
        if not rubric.strip():
            raise ValueError("is empty. Say what earns a high score")
        return rubric.strip()

    @model_validator(mode="after")
    def _has_both_prices_or_none(self) -> Self:
        if (self.price_in is None) != (self.price_out is None):
            raise ValueError("give both price_in and price_out, in dollars for a million tokens")
        return self

    @property
    def costs_money(self) -> bool:
        return bool(self.price_in or self.price_out)

    def worker(self) -> Worker:
        """Its `model` is empty until the server has been asked."""
        return Worker.model_construct(
            model=self.model or "",
            provider=self.provider,
            base_url=self.url if urlsplit(self.url).path else f"{self.url}/v1",
            api_key_env=self.api_key_env,
            price_in=self.price_in or 0.0,
            price_out=self.price_out or 0.0,
            max_tokens=self.max_tokens,
            request={"temperature": 0} | self.request,
        )


def without_addresses(value: Any) -> Any:
    """A copy of some settings, as a stage records them: a service has another URL at each start."""
    if isinstance(value, list):
        return [without_addresses(item) for item in value]
    if not isinstance(value, dict):
        return value
    hidden = ("url", "base_url") if "rubric" in value else ()
    return {
        name: "(address)" if name in hidden and isinstance(item, str) else without_addresses(item)
        for name, item in value.items()
    }
