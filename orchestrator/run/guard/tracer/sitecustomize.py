"""Runs at the start of every Python process of a stage. It notes what the process reads and writes, and refuses a write
to another stage's result.

Any interpreter may run it, so it imports nothing of ours. A note is `KIND SIZE MTIME PATH` and a NUL, and its kind is
`code`, `read`, `written` or `library`.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_REPLACING = os.O_WRONLY | os.O_TRUNC | os.O_APPEND
_INSTALLED = ("/site-packages/", "/dist-packages/")


class _Tracer:
    def __init__(self) -> None:
        self.configure()

    def configure(self) -> None:
        """Again in a command that was forked from a preloaded process."""
        self._trace = os.environ["ORCHESTRATOR_TRACE"]
        self._watched = tuple(f"{folder.rstrip('/')}/" for folder in _listed("ORCHESTRATOR_WATCHED"))
        self._results, self._receipts, self._own = _listed("ORCHESTRATOR_RESULTS") or ("\0", "", "")
        self._disposable = _listed("ORCHESTRATOR_DISPOSABLE")
        self._caches = _listed("ORCHESTRATOR_CACHE_NAMES")
        self._noted: set[tuple[str, str]] = set()

    def opened(self, name: Any, _: object, flags: int) -> None:
        # Importing torch and transformers opens thousands of these.
        if not flags & (_REPLACING | os.O_CREAT) and isinstance(name, str) and _INSTALLED[0] in name:
            return
        if name == self._trace or (path := _absolute(name)) is None:
            return
        # A file that is opened for updating, as a memory map is, is often only read.
        if flags & _REPLACING or (flags & os.O_CREAT and not os.path.exists(path)):
            self._changing(path, os.path.realpath(path), [])
        elif self._is_watched(path) and not path.endswith(".pyc"):
            self._note("read", path)

    def moved(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        self.removed(source, source_folder)
        self.removed(target, target_folder, is_replaced=True)

    def removed(self, name: Any, folder: int | None = None, *, is_replaced: bool = False) -> None:
        if (folder is None or folder < 0) and (path := _absolute(name)):
            parent, last = os.path.split(path)
            real = os.path.join(os.path.realpath(parent), last)
            self._changing(path, real, [] if is_replaced else self._disposable)

    def executed(self, code: Any) -> None:
        path = getattr(code, "co_filename", "<")
        site, installed, inner = path.rpartition(_INSTALLED[0])
        if site.startswith("/"):
            self._note("library", f"{site}{installed}{inner.partition('/')[0]}")
            return
        if path.startswith("<") or (path := _absolute(path)) is None:
            return
        if self._is_watched(path):
            self._note("code", path)
        elif folders := [folder for folder in map(str, sys.path) if folder and path.startswith(f"{folder}/")]:
            site = max(folders, key=len)
            self._note("library", f"{site}/{path[len(site) + 1 :].partition('/')[0]}")

    def imported(self, _: object, name: Any, *__: object) -> None:
        """Only a compiled extension comes with its file."""
        if name and (path := _absolute(name)) and self._is_watched(path):
            self._note("code", path)

    def _is_watched(self, path: str) -> bool:
        return path.startswith(self._watched) and _INSTALLED[0] not in path and _INSTALLED[1] not in path

    def _changing(self, path: str, real: str, allowed: list[str]) -> None:
        result, *parts = real.removeprefix(f"{self._results}/").split("/")
        if result not in ("", self._own) and os.path.exists(f"{self._receipts}/{result}.json"):
            from fnmatch import fnmatchcase

            is_cache = any(fnmatchcase(part, cache) for part in parts for cache in self._caches)
            if not is_cache and not any(fnmatchcase("/".join([result, *parts, ""]), glob) for glob in allowed):
                raise PermissionError(13, "A stage may not change the result of another stage", path)
        if self._is_watched(path):
            self._note("written", path)

    def _note(self, kind: str, path: str) -> None:
        if (kind, path) in self._noted:
            return
        try:
            status = os.stat(path) if kind in ("code", "read") else None
            self._noted.add((kind, path))
            stamp = f"{status.st_size} {status.st_mtime_ns}" if status else "0 0"
            # Opened each time, since a program may close or reuse any descriptor.
            descriptor = os.open(self._trace, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, os.fsencode(f"{kind} {stamp} {path}\0"))
            finally:
                os.close(descriptor)
        except (OSError, ValueError):
            pass


def _listed(variable: str) -> list[str]:
    return [item for item in os.environ.get(variable, "").split("\n") if item]


def _absolute(name: Any) -> str | None:
    try:
        return os.path.abspath(os.fsdecode(name))
    except (TypeError, OSError):  # A descriptor, or a working folder that is gone.
        return None


def _install() -> None:
    tracer = _Tracer()
    handlers: dict[str, Callable[..., None]] = {
        "open": tracer.opened,
        "exec": tracer.executed,
        "import": tracer.imported,
        "os.rename": tracer.moved,
        "os.remove": tracer.removed,
        "shutil.rmtree": tracer.removed,
        "orchestrator.forked": tracer.configure,
    }

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:
            handlers[event](*arguments)

    sys.addaudithook(hook)


def _hand_over() -> None:
    """To the `sitecustomize` that this one hides, if there is one."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if os.environ.get("ORCHESTRATOR_TRACE") and sys.version_info >= (3, 9):
        _install()
    _hand_over()
