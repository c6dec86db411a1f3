"""Makes the folder that a command starts in: empty, or a copy of a lost attempt's or of a shorter result."""

import contextlib
import fcntl
import shutil
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from orchestrator.run.guard.command import Command
from orchestrator.store.digests import Digests
from orchestrator.store.documents import read_document, replace_document
from orchestrator.store.layout import ResultId
from orchestrator.store.metrics import result_file
from orchestrator.store.receipts import Receipt, folder_damage
from orchestrator.store.trees import delete_tree

_NOTE = "growth.json"
_FICLONE = 0x40049409  # Linux's request to share a file's blocks. Python names it from 3.12 on.


@dataclass(frozen=True)
class Growth:
    """What an unfinished result's folder began as. A note keeps it for later attempts."""

    grew_from: str
    saved_seconds: float
    result_changed_at: int | None
    """Of the result file that came with the copy."""


def prepare_folder(command: Command, digests: Digests) -> Growth | None:
    note, root = command.root.note(command.result, _NOTE), command.root
    if not command.folder.exists():
        note.unlink(missing_ok=True)
        if command.resume_from:
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(root.note(command.resume_from, _NOTE), note)
            # A copy, because the lost attempt may still have files of the old folder open.
            _copy(command, command.resume_from).rename(command.folder)
            shutil.rmtree(root.result_folder(command.resume_from), ignore_errors=True)
        elif command.grows_from:
            _grow(command, command.grows_from, digests)
    command.folder.mkdir(parents=True, exist_ok=True)
    saved = read_document(note)
    return Growth(saved["grew_from"], saved["saved_seconds"], saved["result_changed_at"]) if saved else None


def has_shorter_result(command: Command, growth: Growth) -> bool:
    """Whether the result file is still the one that came with the copy."""
    return growth.result_changed_at is not None and result_changed_at(command.result_file) == growth.result_changed_at


def forget_growth(command: Command) -> None:
    command.root.note(command.result, _NOTE).unlink(missing_ok=True)


def _grow(command: Command, shorter: Receipt, digests: Digests) -> None:
    partial = _copy(command, shorter.result)
    if folder_damage(command.root, shorter, digests, ()):  # It has changed since the driver chose it.
        delete_tree(partial)
        return
    is_inside = command.result_file.is_relative_to(command.folder)
    changed_at = result_changed_at(partial / command.result_file.relative_to(command.folder)) if is_inside else None
    saved = (shorter.attempt.elapsed_seconds or 0) + (shorter.attempt.saved_seconds or 0)
    growth = Growth(str(shorter.result), round(saved, 3), changed_at)
    replace_document(command.root.note(command.result, _NOTE), asdict(growth), durable=True)
    partial.rename(command.folder)


def _copy(command: Command, origin: ResultId) -> Path:
    partial = command.folder.with_name(f".{command.folder.name}.partial")
    delete_tree(partial)
    shutil.copytree(command.root.result_folder(origin), partial, symlinks=True, copy_function=_clone_or_copy)
    return partial


def _clone_or_copy(source: str, target: str) -> None:
    """Never a hard link: a script that appends to its log, or saves over a checkpoint, would change the original."""
    if not Path(source).is_file():
        return
    if sys.platform == "linux":
        with contextlib.suppress(OSError), Path(source).open("rb") as old, Path(target).open("wb") as new:
            fcntl.ioctl(new, _FICLONE, old.fileno())
            shutil.copystat(source, target)
            return
    shutil.copy2(source, target)


def result_changed_at(path: Path) -> int | None:
    return file.stat().st_mtime_ns if (file := result_file(path)).is_file() else None
