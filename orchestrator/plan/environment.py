"""Variables of the launching environment that are keyed and stored by name alone."""

import json
import os
import re
from collections.abc import Collection

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API_?|ACCESS_|PRIVATE_)KEY)($|_)|_KEY$")
# Anything shorter would blank out ordinary words.
_SHORTEST_SECRET = 6


def looks_secret(name: str) -> bool:
    return _SECRET_NAME.search(name.upper()) is not None and not name.upper().endswith(("_PATH", "_FILE"))


def secret_values(also: Collection[str] = ()) -> list[str]:
    """What to blank out of anything quoted from a log."""
    values = [value for name, value in os.environ.items() if name in also or looks_secret(name)]
    return [value for value in values if len(value) >= _SHORTEST_SECRET]


def reference(name: str, *default: object) -> str:
    """The name of an `oc.env` symbol."""
    return ",".join([name, *(json.dumps(value) for value in default)])


def dereference(text: str) -> str:
    name, has_default, default = text.partition(",")
    if name in os.environ or not has_default:
        return os.environ[name]
    value = json.loads(default)
    return "" if value is None else value if isinstance(value, str) else default
