"""What is written down about attempts and results.

A generation of a result gets at most one verdict, ever: a receipt, or a fence that shuts out a lost attempt.
Both take the same file, so a fenced attempt that wakes up cannot succeed.
"""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from orchestrator.records import Acceptance, Json, PartRow, Reason
from orchestrator.store.digests import Digests, file_digest, files_under
from orchestrator.store.documents import create_document, read_document, replace_document
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.reads import Reads

FileRecords = dict[str, tuple[int, int, str]]
"""Size, time of last change and SHA-256, by name."""


@dataclass(frozen=True)
class Attempt:
    id: str
    result: str
    sweep: str
    segment: int
    number: int
    run_ids: list[str]
    args: list[str]
    log: str | None
    started_at: float
    overrides: list[str] = field(default_factory=list)
    finished_at: float | None = None
    elapsed_seconds: float | None = None
    returncode: int | None = None
    reason: Reason | None = None
    host: str | None = None
    gpus: list[str] = field(default_factory=list)
    gpu_share: float | None = None
    """How many GPUs it asked for, which may be a fraction."""
    error_message: str | None = None
    failure_analysis: str | None = None
    edited: list[str] = field(default_factory=list)
    """Scripts and inputs that changed while it ran."""
    untouched: list[str] = field(default_factory=list)
    """Outputs that were there before it ran, and that it left as they were."""
    notices: list[str] = field(default_factory=list)
    service: bool = False
    grew_from: str | None = None
    """The shorter result of which its folder began as a copy."""
    saved_seconds: float | None = None
    """What that result took, with those that it grew from."""
    read_back: list[str] = field(default_factory=list)
    """Files of the project that were written while it ran, and that it then read."""
    parts: list[PartRow] = field(default_factory=list)
    """By rank, if it has several nodes. `log` and `returncode` are then those of the part that failed first, if any."""

    @property
    def nodes(self) -> int:
        return len(self.parts) or 1

    @classmethod
    def from_json(cls, document: Json) -> "Attempt":
        return cls(**{item.name: document[item.name] for item in fields(cls) if item.name in document})


@dataclass(frozen=True)
class Receipt:
    attempt: Attempt
    identity: Json
    """What the key was made from."""
    files: FileRecords
    outputs: FileRecords
    figures: Json | None
    """The content of the result file."""
    figures_source: str
    """Which file that was, as the config named it."""
    reads: Reads = field(default_factory=Reads)
    accepted: list[Acceptance] = field(default_factory=list)
    """If there are any, `files`, `outputs`, `figures` and `reads` are as the last one found them."""
    disposable: list[str] = field(default_factory=list)
    """The stage's globs of that name, when it ran."""

    @property
    def result(self) -> ResultId:
        return ResultId.parse(self.attempt.result)


Verdict = Receipt | Literal["fenced", "unreadable"] | None


def read_verdict(root: Root, result: ResultId) -> Verdict:
    if not root.receipt(result).exists():
        return None
    document = read_document(root.receipt(result)) or {}
    if document.get("fenced"):
        return "fenced"
    document |= read_document(root.note(result, "accepted.json")) or {}
    try:
        values = {item.name: document[item.name] for item in fields(Receipt) if item.name in document}
        parsed: Json = {"attempt": Attempt.from_json(values["attempt"]), "reads": Reads(**values.get("reads", {}))}
        receipt = Receipt(**values | parsed)
    except (KeyError, TypeError):
        return "unreadable"
    is_whole = all(
        isinstance(part, dict) for part in (receipt.identity, receipt.files, receipt.outputs, receipt.reads.files)
    )
    return receipt if is_whole and receipt.attempt.result == str(result) else "unreadable"


def receipt_damage(root: Root, result: ResultId) -> str | None:
    """For a result that is known to have finished. Nothing is left to know of one whose folder is gone."""
    folder, verdict = root.result_folder(result), read_verdict(root, result)
    if verdict not in (None, "unreadable") or not folder.exists():
        return None
    return (
        f"{root.receipt(result)} is {'damaged' if verdict else 'missing'}, so its result cannot be reused. "
        f"Restore it, or delete {folder} to give the result up."
    )


def read_attempt(path: Path) -> Attempt | None:
    try:
        return Attempt.from_json(read_document(path) or {})
    except TypeError:
        return None


def write_receipt(root: Root, receipt: Receipt) -> bool:
    """The moment of success. False if the attempt was fenced first."""
    return create_document(root.receipt(receipt.result), asdict(receipt))


def fence(root: Root, result: ResultId) -> None:
    """Does nothing if the attempt succeeded first."""
    create_document(root.receipt(result), {"fenced": True})


def record_files(paths: list[Path], base: Path) -> FileRecords:
    """Also flushes the files, so that a receipt never outlives them in a power cut."""
    records = {}
    for path in paths:
        for file in files_under(base / path):
            status = file.stat()
            name = str(path / file.relative_to(base / path))
            records[name] = (status.st_size, status.st_mtime_ns, file_digest(file, flush=True))
    return records


def first_damage(root: Root, receipt: Receipt, digests: Digests, disposable: Collection[str] = ()) -> str | None:
    """Which recorded file is gone or changed, if any."""
    return folder_damage(root, receipt, digests, disposable) or first_changed(Path.cwd(), receipt.outputs, digests)


def folder_damage(root: Root, receipt: Receipt, digests: Digests, disposable: Collection[str]) -> str | None:
    folder = root.result_folder(receipt.result)
    if not folder.is_dir():
        return "its folder is gone"
    for name in _strays(root, receipt.result):
        if name not in receipt.files and (folder / name).exists():
            return f"{name} was added by another stage"
    return first_changed(folder, receipt.files, digests, disposable)


def note_strays(root: Root, result: ResultId, names: list[str]) -> None:
    """Files that appeared in a finished result while a command used it. It is damaged for as long as they are there."""
    replace_document(root.note(result, "strays.json"), {"files": sorted({*_strays(root, result), *names})})


def _strays(root: Root, result: ResultId) -> list[str]:
    return list((read_document(root.note(result, "strays.json")) or {}).get("files", ()))


def matches_any(name: str, globs: Collection[str]) -> bool:
    """A glob that matches a folder matches all that is in it, and `**/` also matches no folder."""
    return any(fnmatchcase(name, form) or fnmatchcase(name, f"{form}/*") for form in glob_forms(globs))


def glob_forms(globs: Collection[str]) -> set[str]:
    return {form for glob in globs for form in (glob, glob.replace("**/", ""))}


def first_changed(base: Path, records: FileRecords, digests: Digests, disposable: Collection[str] = ()) -> str | None:
    for name, (size, changed_at, digest) in records.items():
        path = base / name
        if not path.is_file():
            if matches_any(name, disposable):
                continue
            return f"{name} is gone"
        status = path.stat()
        # A copy has new times, so only content can tell that a file has changed.
        if status.st_size != size or (status.st_mtime_ns != changed_at and digests.of_file(path) != digest):
            return f"{name} has changed"
    return None
