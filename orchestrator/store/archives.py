"""Moves sweeps into a bundle, in steps that can each be done again.

The move is entered in `archives.json`; the bundle is built under another name and then renamed; and only what the
bundle is seen to hold is removed from the root. If the root's disk is too full for the entry, the bundle holds it
until there is room.
"""

import contextlib
import errno
import itertools
import os
import platform
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.records import ArchiveRecord, Pin
from orchestrator.store.catalog import read_pins, write_pins
from orchestrator.store.coordination import Lock, is_held
from orchestrator.store.digests import digest_of
from orchestrator.store.documents import read_document, replace_document
from orchestrator.store.history import History
from orchestrator.store.housekeeping import Tell, housekeeping, launches_held_back, refuse_blind_removal
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.manifest import current_manifest, write_manifest
from orchestrator.store.needs import Needs, stored_results
from orchestrator.store.receipts import Receipt, read_verdict
from orchestrator.store.submissions import live_job
from orchestrator.store.trees import copy_tree, delete_tree, discard, empty_trash, flush_folder, is_copied, link_target


@dataclass(frozen=True)
class Archived:
    bundle: Root
    kept: int
    """How many of the bundle's results the root still has too."""
    changed: list[str]
    """Sweeps that stay, because they are no longer what an interrupted archive copied."""


class BundleContents:
    """Everything that goes into a bundle, where it has the same path as in the root."""

    def __init__(
        self, root: Root, histories: list[History], results: Collection[ResultId], paths: Collection[Path]
    ) -> None:
        self._root = root
        self._results = results
        self._locks = {history.sweep.lock for history in histories}
        entries = [entry for history in histories for entry in history.segments[-1].stages.values()]
        # A reused result's log is in the folder of the sweep that made it.
        named = [path for entry in entries for path in (entry.get("log"), entry.get("metrics"))]
        named += [part["log"] for entry in entries for part in entry.get("parts") or ()]
        others = [root.folder / path for path in named if path]
        sources = {
            *(history.sweep.folder for history in histories),
            *map(root.result_folder, results),
            *map(root.receipt, self._generations()),
            *(
                root.note(result, f"{kind}.json")
                for result in results
                for kind in ("accepted", "strays", "reads", "work")
            ),
            *root.notes_folder.glob("*.alias.json"),
            *(self._up_to_first_link(path) for path in (*paths, *others) if self._is_in_root(path)),
        }
        self._sources = {path for path in sources if os.path.lexists(path) and sources.isdisjoint(path.parents)}

    def holds(self, path: Path) -> bool:
        return not self._sources.isdisjoint((path, *path.parents))

    def copy_to(self, bundle: Root, leaving: Collection[Path], pins: list[Pin], origin: Mapping[str, object]) -> None:
        """`leaving` are folders that are never written again and will leave the root: their files need no copy."""
        copies: dict[tuple[int, int], Path] = {}
        for source in sorted(self._sources):
            target = bundle.folder / source.relative_to(self._root.folder)
            copy_tree(source, target, self._retargeted, copies, hard_links=source in leaving, skipped=self._locks)
            if not is_copied(source, target, self._locks):
                raise UsageError(f"{source} changed while it was copied. Nothing was removed. Run the command again.")
        # Generations are counted by their locks and receipts, so none may be missing.
        for lock in map(bundle.result_lock, self._generations()):
            lock.parent.mkdir(exist_ok=True)
            lock.touch()
        if pins:
            write_pins(bundle, pins)
        replace_document(bundle.origin, origin, durable=True, indent=2)
        flush_folder(bundle.folder)

    def _generations(self) -> set[ResultId]:
        made = (r for r in self._results if self._root.receipt(r).exists() or self._root.result_lock(r).exists())
        return {result.in_generation(number) for result in made for number in range(1, result.generation + 1)}

    def _retargeted(self, link: Path) -> Path:
        target = link_target(link)
        return Path(os.path.relpath(target, link.parent)) if self.holds(target) else target

    def _is_in_root(self, path: Path) -> bool:
        return self._root.folder in path.parents and ".." not in path.parts

    def _up_to_first_link(self, path: Path) -> Path:
        return next((part for part in reversed(path.parents) if self._is_in_root(part) and part.is_symlink()), path)


def archive_sweeps(root: Root, names: list[str], to: Path | None, tell: Tell) -> Archived:
    names = sorted({name.rstrip("/") for name in names})
    if _earlier_record(root, names, to) is None:
        for name in names:
            root.launched_sweep(name)
    refuse_blind_removal(root, *(root.sweep(name).folder for name in names))
    with housekeeping(root, tell), _sweeps_locked(root, names):
        record = _earlier_record(root, names, to)
        if record is None or not _has_bundle(root, record):
            record = _build_bundle(root, names, to, abandoned=record)
        bundle, changed = _bundle_of(root, record), []
        if not record["finished_at"]:
            with launches_held_back(root, tell, ours=names):
                changed = _remove_originals(root, record)
            _rewrite_manifests(bundle)
            record = {**record, "finished_at": time.time()}
            if not _saved_if_room(root, record):
                empty_trash(root)
                _save_record(root, record)
        empty_trash(root)
    return Archived(bundle, len(set(stored_results(bundle)) & set(stored_results(root))), changed)


def _earlier_record(root: Root, names: list[str], to: Path | None) -> ArchiveRecord | None:
    """The record of this same command, if it was interrupted or has nothing left to do."""
    records, origin = root.read_archives(), (to and read_document(Root.at(to).origin)) or {}
    if "record" in origin and origin["root"] == str(root.folder) and all(r["id"] != origin["id"] for r in records):
        records.append(origin["record"])
    record = next((record for record in reversed(records) if record["sweeps"] == names), None)
    if record and record["finished_at"] and any(root.sweep(name).segments() for name in names):
        return None
    return record


@contextlib.contextmanager
def _sweeps_locked(root: Root, names: list[str]) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        for sweep in (sweep for sweep in map(root.sweep, names) if sweep.folder.exists()):
            if (lock := Lock.acquire(sweep.lock, patience=1)) is None:
                raise UsageError(f"The sweep {sweep.name} is running. Let it end, or `cancel {sweep.name}`.")
            # As starting, so that an interrupted sweep is not taken for a running one.
            held.enter_context(lock)
            if live := live_job(sweep):
                raise UsageError(
                    f"Slurm job {live[0].job} will run {sweep.name}. Let it end, or `cancel {sweep.name}`."
                )
            with _unless_full():
                lock.write_note({"pid": os.getpid(), "host": platform.node(), "starting": True})
        yield


def _build_bundle(root: Root, names: list[str], to: Path | None, abandoned: ArchiveRecord | None) -> ArchiveRecord:
    histories = [History.load(root, root.launched_sweep(name).name) for name in names]
    if abandoned:
        delete_tree(_partial(root, abandoned))
    folder = to or (root.folder / abandoned["bundle"] if abandoned else _default_place(root, names))
    folder = folder.expanduser().resolve()
    pins = [pin for pin in read_pins(root) if pin["sweep"] in names]
    ours = Needs(root)
    for history in histories:
        ours.add_sweep(history)
        ours.add_dropped(history)
    ours.add_pins(pins)
    # Results that they have replaced go along too, or they would be left to be reused in place of the newer ones.
    theirs = {*ours.results, *(result for history in histories for result in history.all_results())}
    leaving = Needs.of_root(root, names).unneeded(theirs - ours.from_results)
    results = {*ours.results, *leaving}
    for result in results:
        if is_held(root.result_lock(result)):
            raise UsageError(f"A command is still at work in {root.result_folder(result)}. Archive once it has ended.")
    contents = BundleContents(root, histories, results, ours.paths)
    _refuse_bad_place(root, folder, contents)
    record: ArchiveRecord = {
        "id": abandoned["id"] if abandoned else os.urandom(8).hex(),
        "bundle": root.relative(folder),
        "sweeps": names,
        "results": sorted(map(str, results - ours.from_results)),
        "finished_at": None,
    }
    origin: dict[str, object] = {"root": str(root.folder), "sweeps": names}
    if not _saved_if_room(root, record):
        # The same command must come to the same id, to find what an interrupted one left.
        record["id"] = abandoned["id"] if abandoned else digest_of([origin, str(folder), len(root.read_archives())])
        origin["record"] = record
        delete_tree(_partial(root, record))
    finished = {root.result_folder(result) for result in leaving if isinstance(read_verdict(root, result), Receipt)}
    try:
        contents.copy_to(Root(_partial(root, record)), finished, pins, {"id": record["id"], **origin})
        _partial(root, record).rename(folder)
    except BaseException:
        if not _has_bundle(root, record):
            delete_tree(_partial(root, record))
            with _unless_full():
                _save_record(root, record, forget=True)
        raise
    flush_folder(folder.parent)
    return record


def _remove_originals(root: Root, record: ArchiveRecord) -> list[str]:
    bundle = _bundle_of(root, record)
    present = [sweep for sweep in map(root.sweep, record["sweeps"]) if sweep.segments()]
    copied = [sweep for sweep in present if is_copied(sweep.folder, bundle.sweep(sweep.name).folder, {sweep.lock})]
    needs = Needs.of_root(root, [sweep.name for sweep in copied])
    results = map(ResultId.parse, record["results"])
    results_copied = [r for r in results if is_copied(root.result_folder(r), bundle.result_folder(r))]
    for sweep in copied:
        discard(sweep.folder)
    for result in needs.unneeded(results_copied):
        discard(root.result_folder(result))
    return [sweep.name for sweep in present if sweep not in copied]


def _rewrite_manifests(bundle: Root) -> None:
    """Points the manifests' absolute paths, which scripts read, into the bundle."""
    for sweep in bundle.sweeps():
        if (manifest := current_manifest(bundle, sweep))["status"] != "running":
            write_manifest(sweep, manifest)


def _default_place(root: Root, names: list[str]) -> Path:
    name = f"{names[0]}-{time.strftime('%Y%m%d-%H%M%S')}"
    places = (root.bundles / (f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
    return next(place for place in places if not place.exists())


def _refuse_bad_place(root: Root, folder: Path, contents: BundleContents) -> None:
    if contents.holds(folder) or (folder.is_relative_to(root.folder) and root.bundles not in folder.parents):
        raise UsageError(
            f"--to: {folder} is among the root's own files. Name a folder outside it or in {root.bundles}."
        )
    if folder.exists() and (not folder.is_dir() or folder.is_mount() or any(folder.iterdir())):
        raise UsageError(f"--to: {folder} exists already. A bundle is a new folder, such as {folder / 'bundle'}.")


def _bundle_of(root: Root, record: ArchiveRecord) -> Root:
    return Root.at(root.folder / record["bundle"])


def _partial(root: Root, record: ArchiveRecord) -> Path:
    return _bundle_of(root, record).folder.with_name(f".{record['id']}.partial")


def _has_bundle(root: Root, record: ArchiveRecord) -> bool:
    return bool((read_document(_bundle_of(root, record).origin) or {}).get("id") == record["id"])


@contextlib.contextmanager
def _unless_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


def _saved_if_room(root: Root, record: ArchiveRecord) -> bool:
    with _unless_full():
        _save_record(root, record)
        return True
    return False


def _save_record(root: Root, record: ArchiveRecord, *, forget: bool = False) -> None:
    others = [other for other in root.read_archives() if other["id"] != record["id"]]
    replace_document(root.archives, {"archives": others if forget else [*others, record]}, durable=True, indent=2)
    flush_folder(root.folder)
