"""Versioned JSON files that a crash or a full disk leaves either whole or untouched."""

import errno
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.records import Json

SCHEMA_VERSION = 1


def replace_text(path: Path, text: str, *, durable: bool = False) -> None:
    with _partial_file(path, text, durable) as partial:
        partial.replace(path)


def replace_document(
    path: Path, document: Mapping[str, object], *, durable: bool = False, indent: int | None = None
) -> None:
    replace_text(path, _encode(document, indent), durable=durable)


def create_document(path: Path, document: Mapping[str, object]) -> bool:
    """Write a file that is written once. False if another writer was first."""
    with _partial_file(path, _encode(document, None), durable=True) as partial:
        try:
            os.link(partial, path)
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            # A filesystem without hard links offers nothing better than to look first.
            if path.exists():
                return False
            partial.replace(path)
    return True


def read_document(path: Path) -> Json | None:
    """None if the file is missing or is not a JSON object."""
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if not isinstance(document, dict) or not isinstance(document.get("schema_version", SCHEMA_VERSION), int):
        return None
    refuse_newer(document.get("schema_version", SCHEMA_VERSION), path)
    return document


def read_list(path: Path, name: str, types: Mapping[str, type]) -> list[Any]:
    """For a list of records that nothing can rebuild: a damaged file must not pass for an empty one."""
    if not os.path.lexists(path):
        return []
    items = (read_document(path) or {}).get(name)
    if not isinstance(items, list) or not all(_has_types(item, types) for item in items):
        raise UsageError(f"{path} is damaged. Restore it, or delete it to forget its {name}.")
    return items


def _has_types(item: object, types: Mapping[str, type]) -> bool:
    return isinstance(item, dict) and all(key in item and isinstance(item[key], kind) for key, kind in types.items())


def refuse_newer(version: int, path: Path) -> None:
    if version > SCHEMA_VERSION:
        raise UsageError(f"{path} has format {version}, from a newer release of the orchestrator. Upgrade to open it.")


def _encode(document: Mapping[str, object], indent: int | None) -> str:
    return json.dumps({"schema_version": SCHEMA_VERSION, **document}, indent=indent) + "\n"


@contextmanager
def _partial_file(path: Path, text: str, durable: bool) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        yield partial
    finally:
        partial.unlink(missing_ok=True)
