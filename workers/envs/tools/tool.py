"""One tool: its schema, the arguments that it accepts, and its result as text."""

import dataclasses
import inspect
import json
from collections.abc import Callable
from datetime import date, time
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, get_type_hints
from uuid import UUID

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from workers.chat.schemas import schema_of
from workers.envs.tools.references import WHAT_A_TOOL_NEEDS
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

_WRITTEN_BY_PYDANTIC = (BaseModel, date, time, Decimal, Enum, PurePath, UUID)


class BadArguments(Exception):
    """Its text is for the model."""


class Tool:
    def __init__(self, function: Callable[..., Any], name: str, *, is_method: bool = False) -> None:
        """A method comes bound, to any object: each episode calls its own instance's."""
        self.function, self.name, self.is_method = function, name, is_method
        self._parameters = inspect.signature(function).parameters
        for parameter in self._parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise StageError(f"the tool {name} is called by keyword, so its {parameter.name} must be a plain one")
        try:
            self.schema = schema_of(function)
            hints = get_type_hints(function, include_extras=True)
            self._types = {each: TypeAdapter(hints[each]) for each in self._parameters}
        except Exception as error:  # Each library has its own kinds.
            cause = str(error).splitlines()[0].rstrip(".!")
            advice = WHAT_A_TOOL_NEEDS + " Start a helper's name with an underscore." * is_method
            raise StageError(f"cannot describe the tool {name} to the model: {cause}. {advice}") from None
        self.schema["function"]["name"] = name

    def checked(self, arguments: JsonObject) -> dict[str, Any]:
        """The arguments as the types that the hints name. Nothing is coerced: "7" is not an integer."""
        given, known = arguments.keys(), self._parameters
        faults = [f"{name} is missing" for name, own in known.items() if name not in given and own.default is own.empty]
        faults += [f"there is no argument {name[:40]}" for name in arguments if name not in known]
        values = {}
        for name in (name for name in known if name in given):
            value, choices = arguments[name], self.schema["function"]["parameters"]["properties"][name].get("enum")
            if value is None and known[name].default is None:
                continue
            try:
                values[name] = self._types[name].validate_json(json.dumps(value), strict=True)
            except ValidationError as error:
                faults.append(f"{name}: {error.errors()[0]['msg']}")
            else:
                if choices and value is not None and value not in choices:
                    faults.append(f"{name} must be one of {json.dumps(choices, ensure_ascii=False)}")
        if faults:
            raise BadArguments(f"bad arguments for {self.name}({', '.join(known)}): {'; '.join(faults)}")
        return values


def as_text(result: Any) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(result, str):
        return result
    return json.dumps(result, ensure_ascii=False, allow_nan=False, default=_as_json)


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    if isinstance(value, _WRITTEN_BY_PYDANTIC) or dataclasses.is_dataclass(value):
        return to_jsonable_python(value)
    raise TypeError(f"it holds a {type(value).__name__}")
