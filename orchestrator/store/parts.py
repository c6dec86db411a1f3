"""The files of a stage on several nodes. Its first part has the result's own lock, and the others are beside that."""

import contextlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from orchestrator.records import Json
from orchestrator.store.documents import create_document, read_document
from orchestrator.store.layout import ResultId, Root, SegmentPaths


def part_log(segment: SegmentPaths, attempt_id: str, rank: int) -> Path:
    return segment.log(f"{attempt_id}.part{rank}" if rank else attempt_id)


def part_lock(root: Root, result: ResultId, rank: int) -> Path:
    return _locks_folder(root, result) / str(rank) if rank else root.result_lock(result)


def other_parts_locks(root: Root, result: ResultId) -> list[Path]:
    """Of any attempt at the result, however many nodes that had."""
    return _listed(_locks_folder(root, result))


def part_trace(root: Root, result: ResultId, rank: int) -> Path:
    """One for each node, since a network filesystem loses what several append to one file."""
    return traces_folder(root, result) / str(rank) if rank else root.note(result, "trace")


def other_parts_traces(root: Root, result: ResultId) -> list[Path]:
    return _listed(traces_folder(root, result))


def traces_folder(root: Root, result: ResultId) -> Path:
    return root.note(result, "traces")


@dataclass(frozen=True)
class Mailbox:
    """What the guards of one attempt tell each other. Each message is written once."""

    folder: Path

    @classmethod
    def of(cls, segment: SegmentPaths, marker: str) -> "Mailbox":
        return cls(segment.folder / "parts" / marker)

    def post(self, name: str, message: Json) -> None:
        """Of several with one name, the first stays."""
        create_document(self.folder / name, message)

    def read(self, name: str) -> Json | None:
        # Listing the folder gets past a network filesystem's memory that a name did not exist.
        return read_document(self.folder / name) if name in self.names() else None

    def read_all(self) -> dict[str, Json]:
        documents = ((name, read_document(self.folder / name)) for name in self.names())
        return {name: document for name, document in documents if document}

    def names(self) -> set[str]:
        return {path.name for path in _listed(self.folder)}

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _locks_folder(root: Root, result: ResultId) -> Path:
    return root.result_lock(result).with_name(f"{result}.parts")


def _listed(folder: Path) -> list[Path]:
    with contextlib.suppress(FileNotFoundError):
        return sorted(folder.iterdir())
    return []
