"""Requests left as files, so that they reach a driver or a guard on any machine that sees the root."""

import os

from orchestrator.store.documents import read_document, replace_document
from orchestrator.store.layout import SegmentPaths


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
