"""A guard keeps changing the note on its lock, by which others tell a slow attempt from a frozen one."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from orchestrator.records import LockNote
from orchestrator.store.coordination import Lock, read_note

_HEARTBEAT_SECONDS = 1.0
_SILENCE_SECONDS = 10.0


@contextlib.contextmanager
def heartbeat(lock: Lock, holder: LockNote) -> Iterator[None]:
    over = threading.Event()

    def beat() -> None:
        while not over.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                lock.write_note({**holder, "heartbeat": int(time.time())})

    lock.write_note({**holder, "heartbeat": int(time.time())})
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        over.set()
        heart.join()
        lock.write_note(None)


class Heartbeats:
    def __init__(self) -> None:
        self._last_seen: dict[Path, tuple[LockNote | None, float]] = {}

    def is_silent(self, lock: Path) -> bool:
        """Whether its note has been the same at every call for a while."""
        note = read_note(lock)
        if lock not in self._last_seen or self._last_seen[lock][0] != note:
            self._last_seen[lock] = (note, time.monotonic())
        return time.monotonic() - self._last_seen[lock][1] > _SILENCE_SECONDS
