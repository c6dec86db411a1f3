"""What a command read beside its keyed inputs, and whether those files are still the same."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from orchestrator.store.digests import Digests
from orchestrator.store.documents import read_document, replace_document
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.libraries import Libraries

EDITED = "edited"
"""In place of the digest of a file that changed while the command ran."""
_IN_NEED = re.compile(r"\$\{out:([\w-]+)\}/(.+)", re.DOTALL)
_MOST_NAMED = 5


@dataclass(frozen=True)
class Reads:
    files: dict[str, str] = field(default_factory=dict)
    """SHA-256, by a path that is absolute, from the launch folder, or from `${out:NEED}`."""
    libraries: Libraries = field(default_factory=dict)

    def as_now(self, folders: Mapping[str, Path], digests: Digests) -> "Reads":
        """With the files' present content, and without those that are gone. `folders` are the needs'."""
        files = {}
        for name in self.files:
            inside = _IN_NEED.fullmatch(name)
            path = folders[inside[1]] / inside[2] if inside and inside[1] in folders else Path(name).absolute()
            try:
                files[name] = digests.of_file(path)
            except OSError:
                continue
        return Reads(files, self.libraries)

    def changes(self, folders: Mapping[str, Path], digests: Digests) -> str | None:
        now = self.as_now(folders, digests).files
        found = [
            f"{name} {'is gone' if name not in now else 'changed while it ran' if was == EDITED else 'has changed'}"
            for name, was in self.files.items()
            if now.get(name) != was
        ]
        more = [f"and {len(found) - _MOST_NAMED:,} more"] * (len(found) > _MOST_NAMED)
        return ", ".join([*found[:_MOST_NAMED], *more]) or None


def in_need(need: str, name: Path) -> str:
    return f"${{out:{need}}}/{name}"


def read_unfinished(root: Root, result: ResultId) -> Reads:
    """What the attempts at a result that has no receipt have read."""
    document = read_document(root.note(result, "reads.json")) or {}
    return Reads(document.get("files", {}), document.get("libraries", {}))


def write_unfinished(root: Root, result: ResultId, reads: Reads) -> None:
    replace_document(root.note(result, "reads.json"), asdict(reads))
