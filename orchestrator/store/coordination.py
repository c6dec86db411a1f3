"""Locks and requests, as files, so that they reach a driver or a guard on any machine that sees the root."""

import fcntl
import json
import os
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self

from orchestrator.records import AdditionAnswer, LockNote
from orchestrator.store.documents import read_document, replace_document
from orchestrator.store.layout import SegmentPaths


class Lock(AbstractContextManager["Lock"]):
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def acquire(cls, path: Path, *, patience: float = 0.0, shared: bool = False) -> Self | None:
        """None if the lock is still taken after `patience` seconds."""
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        deadline = time.monotonic() + patience
        while not _try_lock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
            if time.monotonic() >= deadline:
                os.close(descriptor)
                return None
            time.sleep(0.02)
        if not (path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())):
            # Its holder has moved it away, as `archive` does a sweep's, and it guards nothing any more.
            os.close(descriptor)
            return cls.acquire(path, patience=patience, shared=shared)
        return cls(descriptor)

    def share(self) -> None:
        fcntl.flock(self.descriptor, fcntl.LOCK_SH)

    def write_note(self, note: LockNote | None) -> None:
        text = b"" if note is None else json.dumps(note).encode()
        os.pwrite(self.descriptor, text, 0)
        os.ftruncate(self.descriptor, len(text))

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        os.close(self.descriptor)


def is_held(path: Path) -> bool:
    """Asking takes the lock for an instant, which is why those who want it wait with some patience."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        return not _try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def read_note(path: Path) -> LockNote | None:
    try:
        note: LockNote = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return note


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def request_cancel(segment: SegmentPaths, trials: list[str] | None) -> None:
    """None cancels the whole sweep."""
    replace_document(segment.cancel_requests / f"{os.urandom(6).hex()}.json", {"trials": trials})


def take_cancel_requests(segment: SegmentPaths) -> list[list[str] | None]:
    requests = []
    for path in segment.cancel_requests.glob("*.json"):
        if document := read_document(path):
            requests.append(document["trials"])
        path.unlink()
    return requests


def request_addition(segment: SegmentPaths, overrides: list[str]) -> Path:
    request = segment.addition_requests / f"{time.time_ns()}-{os.urandom(4).hex()}.json"
    replace_document(request, {"overrides": overrides})
    return request


def addition_requests(segment: SegmentPaths) -> list[tuple[Path, list[str]]]:
    """The oldest first. Each stays until it is answered."""
    documents = ((path, read_document(path)) for path in sorted(segment.addition_requests.glob("*.json")))
    return [(path, document["overrides"]) for path, document in documents if document]


def answer_addition(request: Path, answer: AdditionAnswer) -> None:
    replace_document(request.with_suffix(".answer"), answer)
    request.unlink(missing_ok=True)


def take_answer(request: Path) -> AdditionAnswer | None:
    if (document := read_document(request.with_suffix(".answer"))) is None:
        return None
    request.with_suffix(".answer").unlink()
    return {"error": document["error"], "lines": document["lines"]}


def request_stop(segment: SegmentPaths, marker: str, kind: str) -> None:
    """`kind` is the reason to record, or "kill" to cut the grace short."""
    (segment.stop_requests / f"{marker}.{kind}").touch()


def stops_requested(segment: SegmentPaths, marker: str) -> set[str]:
    # Listing the folder gets past a network filesystem's memory that a name did not exist.
    try:
        names = [path.name for path in segment.stop_requests.iterdir()]
    except OSError:
        return set()
    return {kind for name, _, kind in (name.rpartition(".") for name in names) if name == marker}
