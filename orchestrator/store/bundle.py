"""Copies sweeps, with all that they need, into a new root."""

import os
from collections.abc import Collection
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.store.documents import Json, replace_document
from orchestrator.store.history import History
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.pins import write_pins
from orchestrator.store.trees import copy_tree, flush_folder, is_copied, link_target


class Cargo:
    """Everything that goes into a bundle, where it has the same path as in the root."""

    def __init__(
        self, root: Root, histories: list[History], results: Collection[ResultId], paths: Collection[Path]
    ) -> None:
        self._root = root
        self._results = results
        self._locks = {history.sweep.lock for history in histories}
        entries = [entry for history in histories for entry in history.segments[-1].stages.values()]
        # A reused result's log is in the folder of the sweep that made it.
        others = [root.folder / entry[name] for entry in entries for name in ("log", "metrics") if entry.get(name)]
        sources = {
            *(history.sweep.folder for history in histories),
            *map(root.result_folder, results),
            *map(root.receipt, self._generations()),
            *(self._up_to_first_link(path) for path in (*paths, *others) if self._is_in_root(path)),
        }
        self._sources = {path for path in sources if os.path.lexists(path) and sources.isdisjoint(path.parents)}

    def holds(self, path: Path) -> bool:
        return not self._sources.isdisjoint((path, *path.parents))

    def copy_to(self, bundle: Root, leaving: Collection[Path], pins: list[Json], origin: Json) -> None:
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
