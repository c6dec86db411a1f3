"""What a stage's settings class is made of. Its flags, its config defaults and its reference page all come from it."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, PlainSerializer


class Keying(Enum):
    UNKEYED = auto()
    ADDED = auto()


UNKEYED = Keying.UNKEYED
"""Marks a setting that changes how a stage runs and not its result, so it may differ between attempts."""
ADDED = Keying.ADDED
"""Marks a setting that is newer than stored results. It is null in the config, and is neither in the key nor recorded
until it is set, so an upgrade retrains nothing. A group of settings shows its members, and is set once one changes."""

Address = Annotated[str, PlainSerializer(lambda _: "(address)", when_used="json")]
"""A server's URL. A service has another at each start, so a stage records none, and resumes with any."""


@dataclass(frozen=True, eq=False)
class InConfig:
    """The config's default, where stored keys fix it at something other than the flag's. Null passes no flag."""

    value: object


class Options(BaseModel):
    """Base of all settings. A field is a flag, and its docstring is the flag's help."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )

    def keyed_values(self) -> dict[str, Any]:
        """The settings that decide the result, as JSON. Folders are left out, since a root may move."""
        left_out = {
            name
            for name, field in type(self).model_fields.items()
            if UNKEYED in field.metadata
            or field.annotation in (Path, Path | None)
            or (ADDED in field.metadata and getattr(self, name) == field.get_default(call_default_factory=True))
        }
        return self.model_dump(mode="json", exclude=left_out)
