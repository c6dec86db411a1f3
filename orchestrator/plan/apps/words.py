"""What a Hydra app is given: its overrides, and the callback that keeps what it returns."""

import os
import re
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

CALLBACK = "++hydra.callbacks.orchestrator"
CALLBACKS_MODULE = "sweep_orchestrator_callbacks"
_VARIABLE = "ORCHESTRATOR_CALLBACK"
_FOLDER = str(Path(__file__).with_name("inside"))
_BARE = re.compile(r"(?!(null|true|false|inf|nan)\Z)[a-z_/][\w./-]*", re.ASCII | re.IGNORECASE)
_REPLACED = re.compile(r"hydra($|[./](run|mode|sweep|sweeper|launcher)\b)")


def is_replaced(key: str) -> bool:
    """Whether it is one of Hydra's own settings for what a sweep does itself."""
    return _REPLACED.match(key) is not None


def override_word(name: str, value: Any) -> str:
    return name if name.startswith("~") and value is None else f"{name}={_text(value)}"


def run_words(folder: str) -> list[str]:
    # Run by hand, without the variable, the command gets Hydra's idle callback.
    target = f"${{oc.env:{_VARIABLE},hydra.experimental.callback.Callback}}"
    return [override_word("hydra.run.dir", folder), "hydra.mode=RUN", f"{CALLBACK}._target_={target}"]


def callback_variables(env: dict[str, str]) -> dict[str, str]:
    """`env` is the stage's own."""
    path = env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [path, _FOLDER])), _VARIABLE: f"{CALLBACKS_MODULE}.Result"}


def _text(value: Any) -> str:
    """In Hydra's grammar, so that the app reads the same value, of the same type."""
    if isinstance(value, str):
        return value if _BARE.fullmatch(value) else QuotedString(value, Quote.single).with_quotes()
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, dict):
        names = (re.sub(r"[\\()\[\]{}:=, ]", r"\\\g<0>", str(name)) for name in value)
        return "{" + ",".join(f"{name}:{_text(item)}" for name, item in zip(names, value.values(), strict=True)) + "}"
    return "null" if value is None else str(value).lower()
