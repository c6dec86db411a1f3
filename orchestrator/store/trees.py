"""Walks, copies and deletes folders. A link is always treated as a link, and never followed."""

import contextlib
import os
import shutil
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from orchestrator.store.layout import Root

_TRASH = ".deleted"
_SECOND = 10**9
_FileId = tuple[int, int]


def walk(path: Path, skipped: Collection[Path] = (), *, lenient: bool = False) -> Iterator[tuple[Path, os.stat_result]]:
    """The path itself, then all that is in it. What vanishes is left out and, if `lenient`, what may not be read."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, *([PermissionError] if lenient else [])):
        status = path.lstat()
        yield path, status
        for child in sorted(path.iterdir()) if stat.S_ISDIR(status.st_mode) else ():
            if child not in skipped:
                yield from walk(child, skipped, lenient=lenient)


def space_freed(folders: Iterable[Path]) -> dict[Path, int]:
    """The bytes that deleting each in turn would free. A hard-linked file counts only where its last name goes."""
    names: Counter[_FileId] = Counter()
    sizes = dict.fromkeys(folders, 0)
    for folder in sizes:
        for _, status in walk(folder, lenient=True):
            names[file := (status.st_dev, status.st_ino)] += 1
            if stat.S_ISREG(status.st_mode) and (status.st_nlink < 2 or names[file] == status.st_nlink):
                sizes[folder] += status.st_size
    return sizes


def link_target(link: Path) -> Path:
    """One step only: the target may be a link itself."""
    target = link.parent / link.readlink()
    return Path(os.path.normpath(Path(os.path.realpath(target.parent)) / target.name))


def copy_tree(
    source: Path,
    target: Path,
    retarget: Callable[[Path], Path],
    copies: dict[_FileId, Path],
    *,
    hard_links: bool,
    skipped: Collection[Path] = (),
) -> None:
    """Returns once the copy is on the disk. What `target` has already is left, and sockets and pipes are not copied.

    `copies` is kept between calls, so that weights with several names are still stored once.
    """
    folders = [target.parent]
    target.parent.mkdir(parents=True, exist_ok=True)
    for path, status in walk(source, skipped):
        copy = target / path.relative_to(source)
        if stat.S_ISDIR(status.st_mode):
            copy.mkdir(mode=stat.S_IMODE(status.st_mode) | stat.S_IRWXU, exist_ok=True)
            folders.append(copy)
        elif os.path.lexists(copy):
            continue
        elif stat.S_ISLNK(status.st_mode):
            copy.symlink_to(retarget(path))
        elif stat.S_ISREG(status.st_mode):
            file = status.st_dev, status.st_ino
            same_file = copies.get(file, path if hard_links else None)
            if not (same_file and _hard_linked(same_file, copy)):
                _copy_file(path, copy, status)
            if status.st_nlink > 1:
                copies[file] = copy
    for folder in folders:
        flush_folder(folder)


def is_copied(source: Path, target: Path, skipped: Collection[Path] = ()) -> bool:
    """Whether `target` has all that `source` holds now."""
    for path, status in walk(source, skipped):
        if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            continue
        try:
            copy = (target / path.relative_to(source)).lstat()
        except OSError:
            return False
        if stat.S_IFMT(copy.st_mode) != stat.S_IFMT(status.st_mode):
            return False
        # Other filesystems keep coarser times, down to every other second.
        rounding = 2 * _SECOND if copy.st_mtime_ns % _SECOND == 0 else _SECOND // 1000
        changed = status.st_size != copy.st_size or status.st_mtime_ns > copy.st_mtime_ns + rounding
        if changed and stat.S_ISREG(status.st_mode):
            return False
    return True


def delete_tree(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return
    for inner, status in walk(path):
        if stat.S_ISDIR(status.st_mode) and not os.access(inner, os.R_OK | os.W_OK | os.X_OK):
            inner.chmod(status.st_mode | stat.S_IRWXU)
    shutil.rmtree(path)


def discard(path: Path) -> Path:
    """Takes it away in one step, so that nobody ever finds half of it. `empty_trash` frees the space."""
    return path.rename(path.with_name(f".{path.name}.{os.urandom(4).hex()}{_TRASH}"))


def trash(root: Root) -> list[Path]:
    return sorted(path for folder in (root.results_folder, root.sweeps_folder) for path in folder.glob(f".*{_TRASH}"))


def empty_trash(root: Root) -> None:
    """A folder that cannot be deleted, such as one that a container wrote, does not hold up the others."""
    errors = []
    for path in trash(root):
        try:
            delete_tree(path)
        except OSError as error:
            errors.append(f"{path} could not be deleted: {error.strerror}.")
    if errors:
        raise OSError("\n".join(errors))


def flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Not every filesystem can.
        os.fsync(descriptor)
    os.close(descriptor)


def _hard_linked(source: Path, target: Path) -> bool:
    try:
        target.hardlink_to(source)
    except OSError:
        return False
    return True


def _copy_file(source: Path, target: Path, before: os.stat_result) -> None:
    shutil.copyfile(source, target)
    with target.open("rb+") as file:
        # The time from before the copy, so that `is_copied` sees a change during it.
        with contextlib.suppress(OSError):
            os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))
            target.chmod(stat.S_IMODE(before.st_mode))
        os.fsync(file.fileno())
