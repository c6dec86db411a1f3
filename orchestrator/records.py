"""The types."""

from typing import Any

Json = dict[str, Any]
