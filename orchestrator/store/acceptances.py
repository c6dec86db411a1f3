"""A user's word that a result stands although it or its inputs have changed. The receipt itself is never rewritten."""

import getpass
import time
from dataclasses import asdict

from orchestrator.store.documents import read_document, replace_document
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.receipts import Receipt


def accept(root: Root, as_now: Receipt, why: str, key: ResultId) -> None:
    """`key` is what the stage is keyed on by now."""
    result = as_now.result
    accepted = [*as_now.accepted, {"at": time.time(), "user": _user(), "why": why}]
    present = {name: value for name, value in asdict(as_now).items() if name not in ("attempt", "identity")}
    replace_document(root.note(result, "accepted.json"), {**present, "accepted": accepted}, durable=True)
    if key.key != result.key:
        replace_document(root.note(key.in_generation(1), "alias.json"), {"result": str(result)}, durable=True)


def accepted_for(root: Root, key: ResultId) -> ResultId | None:
    """The result of another key that was accepted in place of this one."""
    name = (read_document(root.note(key.in_generation(1), "alias.json")) or {}).get("result")
    return ResultId.parse(name) if isinstance(name, str) else None


def _user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return None
