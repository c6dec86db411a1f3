"""The types of the values in a sweep file. pydantic checks them, and an error names the place and what was expected."""

import functools
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    model_validator,
)

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.config_files import Config

_TERM = r"(\d+(?:\.\d+)?)\s*([a-z]*)"
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_adapter = functools.cache(TypeAdapter)


class Section(BaseModel):
    """A mapping with fixed keys, in which null counts as absent."""

    model_config = {"frozen": True}

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, mapping: Any) -> Config:
        return entries(_mapping(mapping, cls.model_fields))


def read(annotation: Any, place: str, value: Any) -> Any:
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
    place = ".".join([place, *map(str, first["loc"])])
    if first["type"] == "literal_error":
        raise not_a_choice(place, first["input"], re.findall("'(.*?)'", first["ctx"]["expected"]))
    raise UsageError(f"{place}: {first['msg'].removeprefix('Value error, ')}")


def read_mapping(place: str, value: Any, known: Collection[str] | None = None) -> Config:
    """For a mapping whose values cannot be checked yet, since they are unresolved."""
    try:
        return _mapping(value, known)
    except ValueError as error:
        raise UsageError(f"{place}: {error}") from None


def unexpected(place: str, value: Any, expected: str, hint: str = "") -> UsageError:
    return UsageError(f"{place}: expected {expected}, not {value!r}.{hint}")


def not_a_choice(place: str, value: Any, choices: Collection[str]) -> UsageError:
    return unexpected(place, value, " or ".join(choices), near_match(value, choices, list_all=False))


def expecting(expected: str, test: Callable[[Any], object] = lambda _: True, hint: str = "") -> WrapValidator:
    """Words the error for a value that fails its type, or `test`."""

    def validate(given: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            if test(value := handler(given)):
                return value
        except ValidationError:
            pass
        raise ValueError(f"expected {expected}, not {given!r}.{hint}")

    return WrapValidator(validate)


def at_least(least: int) -> WrapValidator:
    return expecting(f"a whole number, {least} or more", lambda number: number >= least)


def entries(mapping: Any) -> Config:
    """Those that are not null, which counts as absent."""
    return {str(name): value for name, value in _mapping(mapping).items() if value is not None}


def flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from flattened(item)
    else:
        yield value


def _mapping(value: Any, known: Collection[str] | None = None) -> Config:
    if not isinstance(value, dict | None):
        raise ValueError(f"expected a mapping, not {value!r}.")
    for name in value or {}:
        if known is not None and name not in known:
            raise ValueError(f"unknown key {name!r}.{near_match(name, known)}")
    return value or {}


def _in_units(units: dict[str, int]) -> BeforeValidator:
    """Adds up a text such as `1h 30m`. Anything else is left for the number's own check."""

    def total(value: Any) -> Any:
        terms = re.findall(_TERM, text := value.lower()) if isinstance(value, str) else []
        if not terms or re.sub(_TERM, "", text).strip() or any(unit not in units for _, unit in terms):
            return value
        return sum(float(number) * units[unit] for number, unit in terms)

    return BeforeValidator(total)


Flag = Annotated[StrictBool, expecting("true or false")]
Text = Annotated[str, BeforeValidator(lambda v: str(v) if type(v) in (int, float) else v), expecting("text")]
Texts = Annotated[
    tuple[Text, ...],
    BeforeValidator(lambda value: [item for item in flattened(value) if item is not None]),
    AfterValidator(lambda texts: tuple(dict.fromkeys(texts))),
    expecting("a list of texts"),
]
"""Nested lists are flattened, and nulls and repeats dropped. One value counts as a list of one."""
Amount = Annotated[StrictInt | StrictFloat, Field(ge=0, lt=math.inf), expecting("a number, 0 or more")]
Seconds = Annotated[Amount, _in_units(_SECONDS), expecting("seconds, or a time such as 90s, 30m or 2h")]
# Nobody means 16 bytes by `memory: 16`.
Size = Annotated[
    Amount,
    _in_units(_BYTES),
    expecting("a size such as 512MB or 16GiB", lambda size: not 0 < size < 1e6),
    AfterValidator(int),
]
