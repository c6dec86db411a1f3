"""Which of a root's results are still needed, and why."""

import glob
import itertools
import json
import os
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.records import Pin, StageEntry
from orchestrator.store.catalog import read_pins
from orchestrator.store.coordination import is_held
from orchestrator.store.departures import departures
from orchestrator.store.history import History, places_of, read_header
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.receipts import Receipt, read_verdict, receipt_damage
from orchestrator.store.spending import DRY_RUN_BUDGETS
from orchestrator.store.trees import link_target, walk

REFERRED = "a sweep refers to them"
DROPPED = "earlier launches have them, and no later one has made their like; --dropped frees them"
_RESULT_NAME = re.compile(r"\w[\w-]{0,63}-[0-9a-f]{16}(?:\.[1-9]\d*)?", re.ASCII)


def stored_results(root: Root) -> list[ResultId]:
    """Those that have a folder, older generations first. Whatever else lies among them is the user's."""
    results = _results_named(path.name for path in root.results_folder.glob("*"))
    return [result for result in results if root.receipt(result).exists() or root.result_lock(result).exists()]


class Needs:
    """Each method adds what it is given, and all that this was built on or links to."""

    def __init__(self, root: Root) -> None:
        self.root = root
        self.results: dict[ResultId, str] = {}
        """With the first reason found. Some may have no folder."""
        self.paths: set[Path] = set()
        """Paths in the root that are part of those results: `from` folders, `outputs` and the targets of links."""
        self.inputs: set[Path] = set()
        self.from_results: set[ResultId] = set()
        """Results that serve as `from` folders."""
        self.stored = stored_results(root)
        self.histories: list[History] = []
        """Of the sweeps that have been added."""
        self._generations: dict[ResultId, list[ResultId]] = defaultdict(list)
        for result in self.stored:
            self._generations[result.in_generation(1)].append(result)
        self._walked: set[Path] = set()
        self._known_spellings: dict[Path, set[Path]] = {}

    @classmethod
    def of_root(cls, root: Root, leaving: Collection[str] = (), *, free_dropped: bool = False) -> "Needs":
        """All that must stay once the sweeps in `leaving` have gone."""
        needs = cls(root)
        histories = [History.load(root, sweep.name) for sweep in root.sweeps() if sweep.name not in leaving]
        folders = {root.sweep(name).folder: name for name in leaving}
        for history in histories:
            needs.add_sweep(history)
            for path in sorted(needs.paths | needs.inputs) if leaving else ():
                if name := next((folders[part] for part in (path, *path.parents) if part in folders), None):
                    raise UsageError(
                        f"The sweep {history.sweep.name} uses {path}, which would leave with {name}. Archive both, or "
                        f"launch {history.sweep.name} with a copy of it first."
                    )
        needs._add_safeguards(histories, free_dropped)
        return needs

    def add_sweep(self, history: History) -> None:
        """What its last segment has or can resume from, and every folder that it ever named in `from`."""
        _refuse_damage(history.damage)
        self.histories.append(history)
        last = history.segments[-1]
        carried = {trial["id"] for trial in last.header.get("carried", ())}
        places = {place for entry in last.stages.values() for place in places_of(entry) if place[0] not in carried}
        for place, result in history.results().items():
            if place in places:
                self.add_result(result, REFERRED)
        for segment in history.segments:
            for entry in segment.stages.values():
                if folder := from_folder(self.root, entry):
                    self.from_results.update(self.results_at(folder))
                    self.add_path(folder, REFERRED, in_use=segment is last)
                    self._add_links(Path(os.path.realpath(folder)), REFERRED)
        self._add_mentions(last.header, REFERRED)
        self._add_links(history.sweep.folder, REFERRED, {history.sweep.trials / trial for trial in carried})

    def add_dropped(self, history: History) -> None:
        """What no later segment has replaced.

        One replaces nothing if it lacked the trial or stage, did not finish it, was a dry run, or overrode a setting
        that the earlier one took from the sweep file.
        """
        departed = [(segment, departures(segment.header)) for segment in history.segments]
        alike = [[segment for segment, own in departed if own <= most] for most in {own for _, own in departed}]
        real_runs = [[s for s in segments if s.header["budget"] not in DRY_RUN_BUDGETS] for segments in alike]
        for segments in (*alike, *real_runs):
            bound = [entry for segment in segments for entry in segment.stages.values() if entry.get("result")]
            for entries in (bound, [entry for entry in bound if entry["state"] == "ok"]):
                for result in {place: entry["result"] for entry in entries for place in places_of(entry)}.values():
                    self.add_result(ResultId.parse(result), DROPPED)

    def add_pins(self, pins: Iterable[Pin]) -> None:
        for path in (path for pin in pins for path in pin["paths"]):
            self.add_path(self.root.folder / path, "they are pinned")

    def _add_safeguards(self, histories: list[History], free_dropped: bool) -> None:
        """What must stay although no sweep refers to it. Call it last."""
        self.add_pins(read_pins(self.root))
        for history in () if free_dropped else histories:
            self.add_dropped(history)
        for result in _results_named(path.stem for path in self.root.receipts_folder.glob("*.json")):
            if isinstance(receipt := read_verdict(self.root, result), Receipt):
                for path in self.outputs_of(receipt):
                    self.add_path(path, "a stage's outputs lie in them", in_use=False)
            elif damage := receipt_damage(self.root, result):
                _refuse_damage([damage])
        for history in histories:
            # A running sweep learns its keys as it goes, and finds a result before it writes that down.
            stages = {entry["stage"] for entry in history.segments[-1].stages.values()}
            for result in self.stored if is_held(history.sweep.lock) else ():
                if result.stage in stages:
                    self.add_result(result, f"{history.sweep.name} is running, and may yet reuse them")
        for result in self.stored:
            if is_held(self.root.result_lock(result)):
                self.add_result(result, "a command is still at work in them")

    def unneeded(self, among: Iterable[ResultId]) -> list[ResultId]:
        """Those that can go, older generations first: a newer one must never go while an older one is left."""
        candidates = set(among)
        while True:
            free = candidates - self.results.keys()
            finished = ([r for r in results if self._is_finished(r)] for results in self._generations.values())
            newest = [results[-1] for results in finished if results and results[-1] in free and set(results) - free]
            if not newest:
                return [result for result in self.stored if result in free]
            for result in newest:
                self.add_result(result, "they replace older generations that stay, which would be reused again")

    def add_result(self, result: ResultId, why: str) -> None:
        if result in self.results:
            return
        self.results[result] = why
        folder, receipt = self.root.result_folder(result), read_verdict(self.root, result)
        self._add_links(folder, why)
        if isinstance(receipt, Receipt):
            self._add_mentions(receipt.identity, why)
            for path in self.outputs_of(receipt):
                self.add_path(path, why)
            for path in self.from_launch_folder(receipt, map(fixed_part, receipt.identity.get("contents", ()))):
                self.inputs.update(self._in_root(path))
                self.add_path(path, why, in_use=False)
        if not self._is_finished(result):
            # The stage goes on in a later generation, or from a copy of a fenced one.
            for other in self._generations.get(result.in_generation(1), ()):
                is_seed = not folder.exists() and read_verdict(self.root, other) == "fenced"
                if other.generation > result.generation or is_seed:
                    self.add_result(other, why)

    def add_path(self, path: Path, why: str, *, in_use: bool = True) -> None:
        if in_use:
            self.paths.update(self._in_root(path))
        for result in self.results_at(path):
            self.add_result(result, why)

    def _add_mentions(self, document: Mapping[str, object], why: str) -> None:
        """Needs, and results whose folders a config spells out."""
        for name in _RESULT_NAME.findall(json.dumps(document).replace("\\n", " ")):
            self.add_result(ResultId.parse(name), why)

    def _add_links(self, folder: Path, why: str, skipped: Collection[Path] = ()) -> None:
        if folder not in self._walked:
            self._walked.add(folder)
            for path, status in walk(folder, skipped={self.root.folder, *skipped}, lenient=True):
                if stat.S_ISLNK(status.st_mode):
                    self.add_path(link_target(path), why)

    def outputs_of(self, receipt: Receipt) -> list[Path]:
        inside = [self.root.result_folder(receipt.result) / name for name in receipt.files if name.startswith("../")]
        return [*inside, *self.from_launch_folder(receipt, receipt.outputs)]

    def from_launch_folder(self, receipt: Receipt, names: Iterable[str]) -> list[Path]:
        """The names as paths from the launch folder, and from the current one, since the project may have moved."""
        if not (names := list(names)):
            return []
        header = read_header(self.root.sweep(receipt.attempt.sweep).segment(receipt.attempt.segment))
        bases = {Path.cwd(), Path(header["launch_folder"]) if header else Path.cwd()}
        return [base / name for base in bases for name in names]

    def _in_root(self, path: Path) -> list[Path]:
        return [spelling for spelling in self._spellings(path) if spelling.is_relative_to(self.root.folder)]

    def _spellings(self, path: Path) -> set[Path]:
        """As it is written, and with each of the links on its way resolved in turn."""
        if path not in self._known_spellings:
            parents = self._spellings(path.parent) if path.name else {path}
            self._known_spellings[path] = {Path(os.path.normpath(parent / path.name)) for parent in parents}
            if os.path.islink(path):  # noqa: PTH114 - Path.is_symlink raises where it may not look
                self._known_spellings[path] |= self._spellings(link_target(path))
        return self._known_spellings[path]

    def results_at(self, path: Path) -> list[ResultId]:
        folder, spellings = self.root.results_folder, self._in_root(path)
        if folder in spellings:
            return self.stored
        return _results_named(p.relative_to(folder).parts[0] for p in spellings if p.is_relative_to(folder))

    def _is_finished(self, result: ResultId) -> bool:
        return self.root.result_folder(result).exists() and isinstance(read_verdict(self.root, result), Receipt)


def _refuse_damage(damage: list[str]) -> None:
    if damage:
        raise UsageError("\n".join(["Nothing is removed while a damaged record hides what is needed.", *damage]))


def _results_named(names: Iterable[str]) -> list[ResultId]:
    return sorted(ResultId.parse(name) for name in names if _RESULT_NAME.fullmatch(name))


def from_folder(root: Root, entry: StageEntry) -> Path | None:
    if not entry.get("path") or not entry.get("result"):
        return None
    folder = root.folder / entry["path"]
    return None if folder == root.result_folder(ResultId.parse(entry["result"])) else folder


def fixed_part(pattern: str) -> str:
    return str(Path(*itertools.takewhile(lambda part: glob.escape(part) == part, Path(pattern).parts)))
