"""A Python function as chat templates describe it."""

from collections.abc import Callable
from typing import Any

from workers.stage.files import JsonObject


def schema_of(function: Callable[..., Any]) -> JsonObject:
    from transformers.utils.chat_template_utils import get_json_schema  # It brings torch, which `plan` does without.

    return dict(get_json_schema(function))
