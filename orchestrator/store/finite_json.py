"""Reads JSON as Python writes it, with null for each number that no float can hold."""

import json
import math
from typing import Any


def loads(text: bytes) -> Any:
    # NaN and Infinity are not JSON, and would make the manifest unreadable to other languages.
    return json.loads(text, parse_constant=lambda _: None, parse_float=_finite, parse_int=_whole)


def _whole(text: str) -> int | None:
    return None if _finite(text) is None else int(text)


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None
