"""Garbage collection, and how `gc`, `archive` and `pin` keep out of the way of one another and of launches."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.store.coordination import Lock
from orchestrator.store.disposable import Disposable, PathsByResult, discard_disposable, find_disposable
from orchestrator.store.layout import ResultId, Root, SweepPaths
from orchestrator.store.manifest import is_starting
from orchestrator.store.needs import REFERRED, Needs
from orchestrator.store.trees import discard, empty_trash, space_freed, trash

Tell = Callable[[str], None]


def housekeeping(root: Root, tell: Tell) -> Lock:
    if lock := Lock.acquire(root.housekeeping_lock, patience=0.5):
        return lock
    tell("Waiting for another gc, archive or pin in this root.")
    return _wait_for(root.housekeeping_lock)


@contextmanager
def launches_held_back(root: Root, tell: Tell, ours: Collection[str] = ()) -> Iterator[None]:
    """Meanwhile, every sweep has either written down the results that it found, or not begun to look for them."""
    told = False
    while True:
        with _wait_for(root.removal_lock):
            sweeps = [SweepPaths(lock.parent) for lock in root.sweeps_folder.glob("[!.]*/.lock")]
            starting = [sweep.name for sweep in sweeps if sweep.name not in ours and is_starting(sweep)]
            if not starting:
                yield
                return
        if not told:
            tell(f"Waiting until {', '.join(starting)} has started.")
            told = True
        time.sleep(0.1)


def wait_for_removals(root: Root) -> None:
    """For a launch, after it has marked its lock as starting and before it looks for results."""
    _wait_for(root.removal_lock, shared=True).release()


def refuse_blind_removal(root: Root, *more: Path) -> None:
    """Nothing leaves a root while somebody who cannot be seen may need it."""
    for folder in (root.results_folder, root.sweeps_folder, *more):
        if folder.is_symlink():
            raise UsageError(
                f"{folder} is a link to {folder.resolve()}, and nothing is removed through a link: another root may "
                "use it too. Put the folder in the link's place, or link the whole root."
            )
    for folder in root.sweeps_folder.glob("[!.]*"):
        # A sweep on a disk that is not mounted, another user's, half of a copy, or one put away in a subfolder.
        if not folder.is_file() and not _is_accounted_for(SweepPaths(folder)):
            raise UsageError(
                f"{folder} cannot be read as a sweep, so nobody can say which results it needs. "
                f"Restore it, or move it out of {root.sweeps_folder} to give them up."
            )


def _is_accounted_for(sweep: SweepPaths) -> bool:
    """A launch that was refused leaves a folder with no manifest."""
    if not os.access(sweep.folder, os.R_OK | os.X_OK):
        return False
    return not any(sweep.folder.rglob(sweep.manifest.name)) or bool(sweep.segments())


def _wait_for(path: Path, *, shared: bool = False) -> Lock:
    lock = Lock.acquire(path, patience=math.inf, shared=shared)
    assert lock is not None
    return lock


@dataclass(frozen=True)
class Garbage:
    sizes: dict[Path, int]
    spared: dict[str, list[Path]]
    """What stays although no sweep's last launch refers to it, by reason."""
    disposable: dict[ResultId, int]
    """What the disposable files of each result that stays would free, or have freed."""
    disposable_spared: dict[str, PathsByResult]


def find_garbage(root: Root, *, dropped: bool) -> Garbage:
    refuse_blind_removal(root)
    folders, spared, files = _survey(root, dropped)
    return _measured({path: path for path in (*folders, *trash(root))}, spared, files)


def collect_garbage(root: Root, tell: Tell, *, dropped: bool, disposable: bool = False) -> Garbage:
    refuse_blind_removal(root)
    with housekeeping(root, tell):
        with launches_held_back(root, tell):
            folders, spared, files = _survey(root, dropped)
            places = {path: path for path in trash(root)} | {folder: discard(folder) for folder in folders}
            if disposable:
                files = discard_disposable(root, files)
        garbage = _measured(places, spared, files)
        empty_trash(root)
    return garbage


def _survey(root: Root, dropped: bool) -> tuple[list[Path], dict[str, list[Path]], Disposable]:
    needs = Needs.of_root(root, free_dropped=dropped)
    folders = [root.result_folder(result) for result in needs.unneeded(needs.stored)]
    spared = defaultdict(list)
    for result in needs.stored:
        if (why := needs.results.get(result, REFERRED)) != REFERRED:
            spared[why].append(root.result_folder(result))
    return folders, spared, find_disposable(needs)


def _measured(places: dict[Path, Path], spared: dict[str, list[Path]], files: Disposable) -> Garbage:
    """`places` says where each folder lies by now. All is measured together, since results may share files."""
    freed = space_freed([*places.values(), *(path for paths in files.free.values() for path in paths)])
    by_result = {result: sum(freed[path] for path in paths) for result, paths in files.free.items()}
    return Garbage({folder: freed[place] for folder, place in places.items()}, spared, by_result, files.spared)
