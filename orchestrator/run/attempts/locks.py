"""Tells who is making a result, and fences an attempt one of whose guards has died or gone silent."""

import contextlib

from orchestrator.records import LockNote
from orchestrator.run.guard.command import Command
from orchestrator.run.guard.heartbeat import Heartbeats
from orchestrator.store.coordination import Lock, is_held, read_note
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.parts import other_parts_locks
from orchestrator.store.receipts import fence


class ResultLocks:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._heartbeats = Heartbeats()

    def holder(self, result: ResultId, sweep: str) -> LockNote | None:
        """The lock note of a guard that is making it. `sweep` is the one that asks, and has no live attempt there.

        None means that the result is finished, fenced or free to be made.
        """
        path = self._root.result_lock(result)
        if not path.exists():
            return None
        with Lock.acquire(path) or contextlib.nullcontext() as ours:
            others = other_parts_locks(self._root, result)
            held = [*([] if ours else [path]), *filter(is_held, others)]
            silent = [lock for lock in held if self._heartbeats.is_silent(lock)]
            for lock in held:
                note = read_note(lock) or {}
                owner = note.get("sweep", sweep)
                if lock not in silent or (owner != sweep and is_held(self._root.sweep(owner).lock)):
                    return note
            # A guard clears its note only once all of its processes are gone.
            if held or any(map(read_note, (path, *others))):
                fence(self._root, result)
        return None

    def is_ending(self, command: Command) -> bool:
        """Whether a guard of a lost attempt is still at work. A service has no result to fence."""
        if command.service:
            return is_held(command.lock) and not self._heartbeats.is_silent(command.lock)
        holder = self.holder(command.result, command.attempt.sweep)
        return holder is not None and holder.get("marker", command.marker) == command.marker
