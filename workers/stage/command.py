"""Turns a stage's settings class into its command line."""

import argparse
import json
import re
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from workers.stage.errors import StageError, near_match
from workers.stage.settings import Options
from workers.stage.startup import collect_rarely, skip_last_collection

OptionsT = TypeVar("OptionsT", bound=Options)


@dataclass(frozen=True)
class Complaint:
    argument: str | None
    message: str


class BadSettings(Exception):
    def __init__(self, complaints: list[Complaint]) -> None:
        super().__init__("; ".join(": ".join(filter(None, (c.argument, c.message))) for c in complaints))
        self.complaints = complaints


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadSettings([Complaint(None, message)])


def parse(settings_type: type[OptionsT], argv: Sequence[str], description: str | None = None) -> OptionsT:
    try:
        namespace, unknown = _parser(settings_type, description).parse_known_args(argv)
    except argparse.ArgumentError as error:
        name = (error.argument_name or "").split("/")[0].removeprefix("--").replace("-", "_")
        raise BadSettings([Complaint(name or None, f"{error.message}, not true or false")]) from None
    if unknown:
        raise BadSettings([_unknown_word(unknown[0], argv, list(settings_type.model_fields))])
    try:
        return settings_type.model_validate(vars(namespace))
    except ValidationError as error:
        raise BadSettings([_complaint(detail) for detail in error.errors()]) from None


def main(settings_type: type[OptionsT], run: Callable[[OptionsT], None], description: str | None) -> None:
    """The whole `__main__` of a stage: exit 2 for bad settings, 1 for a `StageError`."""
    collect_rarely()
    try:
        run(parse(settings_type, sys.argv[1:], description))
        skip_last_collection()
    except (BadSettings, StageError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadSettings) else 1)


def _parser(settings_type: type[Options], description: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False, exit_on_error=False
    )
    for name, field in settings_type.model_fields.items():
        default = "required" if field.is_required() else f"default: {field.get_default(call_default_factory=True)}"
        text = f"{field.description or ''} ({default})".replace("%", "%%")
        # A trailing _ keeps a name such as json_ apart from pydantic's own.
        flag = "--" + name.rstrip("_").replace("_", "-")
        parser.add_argument(flag, dest=name, help=text, **_reading_of(field.annotation))
    # Only a word with two dashes is a flag. argparse alone takes values such as -1e-06 for flags.
    parser._negative_number_matcher = re.compile(r"-[^-]")
    return parser


def _reading_of(annotation: Any) -> dict[str, Any]:
    kinds = _kinds(annotation)
    if kinds == [bool]:
        return {"action": argparse.BooleanOptionalAction}
    if len(kinds) == 1 and get_origin(kinds[0]) in (list, tuple):
        return {"nargs": "*", **_reading_of(get_args(kinds[0])[0])}
    takes_mapping = any(get_origin(k) is dict or (isinstance(k, type) and issubclass(k, BaseModel)) for k in kinds)
    return {"type": _mapping_or_text} if takes_mapping else {}


def _kinds(annotation: Any) -> list[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        return _kinds(get_args(annotation)[0])
    if origin in (Union, types.UnionType):
        return [kind for member in get_args(annotation) for kind in _kinds(member)]
    return [] if annotation is type(None) else [annotation]


def _mapping_or_text(word: str) -> Any:
    try:
        return json.loads(word) if word.startswith("{") else word
    except ValueError:
        return word


def _unknown_word(word: str, argv: Sequence[str], names: list[str]) -> Complaint:
    if not word.startswith("--"):
        flags = [earlier for earlier in argv[: list(argv).index(word)] if earlier.startswith("--")]
        owner = flags[-1][2:].replace("-", "_") if flags else None
        return Complaint(owner, f"does not take the value {word!r} here")
    name = word[2:].split("=")[0].replace("-", "_")
    if name.removeprefix("no_") in names:
        return Complaint(name.removeprefix("no_"), "expected a value, not true or false")
    return Complaint(name, "is not a setting of this stage" + near_match(name, names))


def _complaint(detail: Any) -> Complaint:
    place = ".".join(str(part) for part in detail["loc"]) or None
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "literal_error":
        choices = detail["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return Complaint(place, f"{message}, not {detail['input']!r}" + near_match(str(detail["input"]), choices))
    if detail["type"] in ("missing", "value_error", "extra_forbidden"):
        return Complaint(place, message)
    return Complaint(place, f"{message}, not {detail['input']!r}")
