"""Placeholders for values that are keyed by name and known only at launch: folders and secrets.

NUL marks them, because no argument or variable can contain it.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

_SYMBOL = re.compile("\0([^\0:]+):([^\0]*)\0")
Filler = Callable[[str, str], str]
"""From a symbol's kind and name to its value."""


def symbol(kind: str, name: str = "") -> str:
    return f"\0{kind}:{name}\0"


def symbols_in(value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield from _SYMBOL.findall(value)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from symbols_in(item)


def as_written(kind: str, name: str) -> str:
    return f"${{{kind}:{name}}}"


def filled(value: Any, fill: Filler = as_written) -> Any:
    if isinstance(value, str):
        return _SYMBOL.sub(lambda match: fill(match[1], match[2]), value) if "\0" in value else value
    if isinstance(value, dict):
        return {key: filled(item, fill) for key, item in value.items()}
    return [filled(item, fill) for item in value] if isinstance(value, list | tuple) else value


def reference(name: str, *default: object) -> str:
    """The name of an `oc.env` symbol."""
    return ",".join([name, *(json.dumps(value) for value in default)])


def dereference(text: str) -> str:
    name, has_default, default = text.partition(",")
    if name in os.environ or not has_default:
        return os.environ[name]
    value = json.loads(default)
    return "" if value is None else value if isinstance(value, str) else default
