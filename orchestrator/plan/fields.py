"""Reads typed values out of a mapping, with errors that name the place."""

import math
import re
from collections.abc import Collection, Iterator
from typing import Any

from orchestrator.errors import UsageError, near_match

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_QUANTITY = r"(\d+(?:\.\d+)?)\s*([a-z]*)"
_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


class Fields:
    """Null counts as absent throughout."""

    def __init__(self, place: str, mapping: Any, known: Collection[str] | None = None) -> None:
        if not isinstance(mapping, dict | None):
            raise UsageError(f"{place}: expected a mapping, not {mapping!r}.")
        self.place = place
        self.mapping: dict[str, Any] = mapping or {}
        self.values = {str(name): value for name, value in self.mapping.items() if value is not None}
        for name in self.mapping:
            if known is not None and name not in known:
                raise UsageError(f"{place}: unknown key {name!r}.{near_match(name, known)}")

    def error(self, name: str, expected: str, hint: str = "") -> UsageError:
        place = f"{self.place}.{name}".lstrip(".")
        return UsageError(f"{place}: expected {expected}, not {self.values.get(name)!r}.{hint}")

    def text(self, name: str) -> str | None:
        value = self.values.get(name)
        if isinstance(value, list | dict | bool):
            raise self.error(name, "text")
        return None if value is None else str(value)

    def texts(self, name: str) -> tuple[str, ...]:
        """A list, with nested lists flattened and nulls dropped. One value counts as a list of one."""
        values = [value for value in flattened(self.values.get(name)) if value is not None]
        if any(isinstance(value, dict | bool) for value in values):
            raise self.error(name, "a list of texts")
        return tuple(dict.fromkeys(str(value) for value in values))

    def flag(self, name: str, default: bool) -> bool:
        value = self.values.get(name, default)
        if not isinstance(value, bool):
            raise self.error(name, "true or false")
        return value

    def choice(self, name: str, choices: tuple[str, ...]) -> Any:
        """The first choice is the default."""
        value = self.values.get(name, choices[0])
        if value not in choices:
            raise self.error(name, " or ".join(choices), near_match(value, choices, list_all=False))
        return str(value)

    def amount(self, name: str, default: float) -> float:
        value = self.values.get(name, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.error(name, "a number, 0 or more")
        return value

    def count(self, name: str, least: int = 0) -> int | None:
        value = self.values.get(name)
        if value is not None and (type(value) is not int or value < least):
            raise self.error(name, f"a whole number, {least} or more")
        return value

    def seconds(self, name: str) -> float | None:
        return self._quantity(name, _SECONDS, "seconds, or a time such as 90s, 30m or 2h")

    def size(self, name: str) -> int | None:
        expected = "a size such as 512MB or 16GiB"
        size = self._quantity(name, _BYTES, expected)
        if size and size < 1e6:  # Nobody means 16 bytes by `memory: 16`.
            raise self.error(name, expected)
        return None if size is None else int(size)

    def _quantity(self, name: str, units: dict[str, int], expected: str) -> float | None:
        if name not in self.values:
            return None
        if not isinstance(self.values[name], str):
            return self.amount(name, 0)
        text = self.values[name].strip().lower()
        terms = re.findall(_QUANTITY, text)
        if not terms or re.sub(_QUANTITY, "", text).strip() or any(unit not in units for _, unit in terms):
            raise self.error(name, expected)
        return sum(float(number) * units[unit] for number, unit in terms)


def flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from flattened(item)
    else:
        yield value
