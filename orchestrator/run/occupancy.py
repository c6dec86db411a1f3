"""Whether someone is making a result, and shutting out an attempt that nobody can vouch for any more."""

import time

from orchestrator.records import Json
from orchestrator.store.coordination import Lock, is_held, read_note
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.receipts import fence

_SILENCE_SECONDS = 10.0


class Occupancy:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._last_seen: dict[ResultId, tuple[Json, float]] = {}

    def holder(self, result: ResultId, sweep: str) -> Json | None:
        """The note of whoever is at work on it. `sweep` is the one that asks, and has no live attempt there.

        None means that the result is finished, fenced or free to be made.
        """
        path = self._root.result_lock(result)
        if not path.exists():
            return None
        if lock := Lock.acquire(path):
            with lock:
                # A guard clears its note only once all of its processes are gone.
                if read_note(path):
                    fence(self._root, result)
            return None
        note = read_note(path) or {}
        if result not in self._last_seen or self._last_seen[result][0] != note:
            self._last_seen[result] = (note, time.monotonic())
        owner = note.get("sweep", sweep)
        abandoned = owner == sweep or not is_held(self._root.sweep(owner).lock)
        if abandoned and time.monotonic() - self._last_seen[result][1] > _SILENCE_SECONDS:
            fence(self._root, result)
            return None
        return note
