"""Names for trials: readable, safe as folders, and the same whatever other trials there are."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from orchestrator.plan.resolvers import slug

_MOST_CHARACTERS = 120
_UNSAFE = re.compile(r"[^A-Za-z0-9._+-]+")


def params_text(params: Mapping[str, Any]) -> str:
    return json.dumps(params, sort_keys=True)


def trial_ids(trials: list[tuple[dict[str, Any], str | None]], earlier: Mapping[str, str]) -> list[str]:
    """Each trial is its axes' values and its `model.id`. `earlier` maps `params_text` to the ids of past launches."""
    plain = [_plain_id(params, model_id) for params, model_id in trials]
    owners: dict[str, str] = {}
    texts = [params_text(params) for params, _ in trials]
    for text, name in (*earlier.items(), *zip(texts, plain, strict=True)):
        owners.setdefault(name, text)
    return [name if owners[name] == text else f"{name}-{_hash(text)}" for text, name in zip(texts, plain, strict=True)]


def _plain_id(params: dict[str, Any], model_id: str | None) -> str:
    model_axes = {"model", "model.id"}.intersection(params) if model_id and slug(model_id) else set()
    parts = [slug(model_id)] if model_axes else []
    parts += [f"{_UNSAFE.sub('-', name)}-{_label(value)}" for name, value in params.items() if name not in model_axes]
    name = "_".join(parts) or "default"
    return name if len(name) <= _MOST_CHARACTERS else f"{name[:_MOST_CHARACTERS]}-{_hash(params_text(params))}"


def _label(value: Any) -> str:
    """A value that loses characters could collide with one added later, so it carries a hash from the start."""
    text = value if isinstance(value, str) else json.dumps(value)
    if text and not _UNSAFE.search(text):
        return text
    return f"{_UNSAFE.sub('-', text)[:40].strip('-')}-{_hash(text)}".lstrip("-")


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def trial_words(trial_id: str) -> str:
    """Follows a message about one trial."""
    return "" if trial_id == "default" else f" (in trial {trial_id})"
