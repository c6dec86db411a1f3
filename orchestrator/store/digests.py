"""Content digests of files and folders."""

import contextlib
import glob
import hashlib
import json
import os
import re
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from orchestrator.store.documents import read_document, replace_document

# These change without anyone editing the code or data beside them.
_NEVER_CONTENT = {"__pycache__", ".git", ".DS_Store", ".ipynb_checkpoints"}
# Swap, lock and backup files of vim, Emacs, nano, Kate, gedit, JetBrains' editors, LibreOffice and Microsoft Office.
_EDITORS = re.compile(
    r"\.(.+\.)?(sw[a-px]|kate-swp)|.+~|#.+#|\.#.+|\.~lock\..+#|~\$.+|.+___jb_\w+___|\.goutputstream-\w+|.+\.(swp|crswap)"
)
# These endings may also be data's, so they count only beside the file that they are a copy of.
_COPY = re.compile(r"(.+)\.(bak|orig|save(\.\d+)?)")
_WORTH_REMEMBERING_BYTES = 1 << 16
# File times are coarse, so a file written this recently may change again and keep its times.
_SETTLED_SECONDS = 2.0


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path, *, flush: bool = False) -> str:
    with path.open("rb") as file:
        if flush:
            with contextlib.suppress(OSError):
                os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_under(path: Path, excluded: Collection[Path] = (), _ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    if path in excluded:
        return
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in _ancestors and real not in excluded:
        for child in sorted(path.iterdir()):
            if child.name not in _NEVER_CONTENT:
                yield from files_under(child, excluded, (*_ancestors, real))


def matching_files(pattern: str, excluded: Collection[Path]) -> list[tuple[str, Path]]:
    """The files of a file, folder or glob, each with a name that stays the same when the project moves."""
    if os.path.lexists(pattern):
        base = Path(os.path.normpath(Path.cwd() / pattern))
        files = files_under(base, excluded)
        return [(str(file.relative_to(base)), file) for file in files if file == base or not _is_editors(file)]
    found = []
    for match in sorted(glob.glob(pattern, recursive=True)):  # noqa: PTH207 - Path.glob refuses absolute patterns
        path = Path(os.path.normpath(Path.cwd() / match))
        if _NEVER_CONTENT.isdisjoint(path.parts) and not any(parent in excluded for parent in path.parents):
            found += [(os.path.relpath(file), file) for file in files_under(path, excluded)]
    asks_for_them = _EDITORS.fullmatch(Path(pattern).name) or _COPY.fullmatch(Path(pattern).name)
    return sorted({(name, file) for name, file in found if asks_for_them or not _is_editors(file)})


def _is_editors(file: Path) -> bool:
    copy = _COPY.fullmatch(file.name)
    return bool(_EDITORS.fullmatch(file.name) or (copy and (file.parent / copy[1]).is_file()))


def stamp_of(files: list[tuple[str, Path]]) -> str:
    """Changes whenever the content may have, without reading it."""
    return digest_of([(name, _stamp(path.stat())) for name, path in files])


class Digests:
    """Reads a large file once: its digest is remembered for as long as its size and times stay the same."""

    def __init__(self, cache: Path | None = None) -> None:
        self._cache = cache
        self._known: dict[str, list[Any]] = ((cache and read_document(cache)) or {}).get("files", {})
        self._learned = False
        self._small: dict[Path, tuple[list[int], str]] = {}

    def of_file(self, path: Path) -> str:
        status = path.stat()
        stamp, known = _stamp(status), self._known.get(str(path))
        if known and known[0] == stamp:
            return str(known[1])
        if path in self._small and self._small[path][0] == stamp:
            return self._small[path][1]
        digest = file_digest(path)
        if time.time() - status.st_ctime <= _SETTLED_SECONDS:
            return digest
        if status.st_size >= _WORTH_REMEMBERING_BYTES:
            self._known[str(path)] = [stamp, digest]
            self._learned = True
        else:
            self._small[path] = stamp, digest
        return digest

    def of_files(self, files: list[tuple[str, Path]]) -> str:
        return digest_of([(name, self.of_file(path)) for name, path in files])

    def save(self) -> None:
        if self._cache and self._learned:
            existing = {path: entry for path, entry in self._known.items() if Path(path).exists()}
            replace_document(self._cache, {"files": existing})


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
