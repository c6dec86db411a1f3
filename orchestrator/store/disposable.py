"""The disposable files of the results that stay: which can go without harm, and what relies on the others."""

import glob
import json
import os
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from orchestrator.records import Json, StageEntry
from orchestrator.store.catalog import read_pins
from orchestrator.store.coordination import is_held
from orchestrator.store.digests import files_under, matching_files
from orchestrator.store.history import History, Segment
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.needs import Needs, fixed_part, from_folder
from orchestrator.store.reads import in_need, read_unfinished
from orchestrator.store.receipts import Receipt, matches_any, read_verdict
from orchestrator.store.trees import discard, walk

_PATH = re.compile(r"[^\s'\",=:{}]+")
_IN_NEED = re.compile(r"\$\{out:([\w-]+)\}/([^\s'\"\\]+)")
_INTERPOLATION = re.compile(r"\$\{.*", re.DOTALL)

PathsByResult = dict[ResultId, list[Path]]


@dataclass(frozen=True)
class Disposable:
    free: PathsByResult
    """A folder stands for all that is in it."""
    spared: dict[str, PathsByResult]
    """By reason."""


def find_disposable(needs: Needs) -> Disposable:
    """`needs` is that of the whole root."""
    root = needs.root
    verdicts = (read_verdict(root, result) for result in needs.stored if result in needs.results)
    receipts = {verdict.result: verdict for verdict in verdicts if isinstance(verdict, Receipt)}
    files = {result: found for result, receipt in receipts.items() if (found := _disposable_files(root, receipt))}
    reasons = _Reliance(needs, receipts, files).reasons() if files else {}
    disposable = Disposable({}, {})
    for result, found in files.items():
        group = disposable.spared.setdefault(reasons[result], {}) if result in reasons else disposable.free
        group[result] = _as_whole_folders(root.result_folder(result), found, receipts[result].disposable)
    return disposable


def discard_disposable(root: Root, disposable: Disposable) -> Disposable:
    """Moves what is free to the trash, and returns where it lies. What cannot be moved is spared."""
    after = Disposable({}, dict(disposable.spared))
    for result, paths in disposable.free.items():
        (empty := root.results_folder / ".disposable").mkdir(exist_ok=True)
        trash = discard(empty)
        for number, path in enumerate(paths):
            try:
                moved = path.rename(trash / str(number))
            except OSError as error:
                why = f"they cannot be deleted ({error.strerror})"
                after.spared.setdefault(why, {}).setdefault(result, []).append(path)
            else:
                after.free.setdefault(result, []).append(moved)
    return after


def _disposable_files(root: Root, receipt: Receipt) -> set[Path]:
    """Those that are still there at their recorded size, and are not behind a link."""
    folder = root.result_folder(receipt.result)
    sizes = {folder / name: size for name, (size, *_) in receipt.files.items() if matches_any(name, receipt.disposable)}
    found = walk(folder, lenient=True) if sizes else ()
    return {path for path, status in found if stat.S_ISREG(status.st_mode) and sizes.get(path) == status.st_size}


def _as_whole_folders(folder: Path, files: Collection[Path], globs: Collection[str]) -> list[Path]:
    """A checkpoint goes in one step, with the links to it, so that no longer run ever starts from a part of one."""
    going: set[Path] = set()
    holding_more: set[Path] = set()
    for path, status in reversed(list(walk(folder, lenient=True))[1:]):
        name = str(path.relative_to(folder))
        if stat.S_ISDIR(status.st_mode):
            goes = path not in holding_more and matches_any(f"{name}/", globs)
        elif stat.S_ISLNK(status.st_mode):
            targets = set(_real(files_under(path))) if _real_path(path).is_relative_to(folder) else set()
            goes = matches_any(name, globs) and bool(targets) and targets.issubset(files)
        else:
            goes = path in files
        if goes:
            going.add(path)
        else:
            holding_more.add(path.parent)
    return sorted(path for path in going if path.parent not in going)


class _Reliance:
    """Finds the results whose disposable files something still relies on."""

    def __init__(self, needs: Needs, receipts: dict[ResultId, Receipt], files: dict[ResultId, set[Path]]) -> None:
        self._needs, self._root, self._receipts = needs, needs.root, receipts
        self._owners = {path: result for result, paths in files.items() for path in paths}
        self._names = {r: [str(p.relative_to(needs.root.result_folder(r))) for p in files[r]] for r in files}
        self._by_read: dict[tuple[str, str], list[ResultId]] = defaultdict(list)
        for result, names in self._names.items():
            for name in names:
                self._by_read[in_need(result.stage, Path(name)), receipts[result].files[name][2]].append(result)
        self._reasons: dict[ResultId, str] = {}
        self._expanded: set[Path] = set()

    def reasons(self) -> dict[ResultId, str]:
        """For each such result, the first reason that is found."""
        root, needs = self._root, self._needs
        # What a stage reads is not known before it ends, and a running sweep may take new trials.
        busy = [sweep.name for sweep in root.sweeps() if is_held(sweep.lock)]
        busy += [str(result) for result in needs.stored if is_held(root.result_lock(result))]
        if busy:
            return dict.fromkeys(self._names, f"{busy[0]} is running, and may yet use them or grow from them")
        for path in (path for pin in read_pins(root) for path in pin["paths"]):
            self._spare(needs.results_at(root.folder / path), "they are pinned")
        self._spare(needs.from_results, "they are in a `from` folder")
        for result in needs.stored:
            if result in needs.results:
                self._add_result(result)
        for history in needs.histories:
            self._add_sweep(history)
        return self._reasons

    def _add_result(self, result: ResultId) -> None:
        folder, receipt = self._root.result_folder(result), self._receipts.get(result)
        for link in _links_in(folder):
            is_disposable = bool(receipt and matches_any(str(link.relative_to(folder)), receipt.disposable))
            files = (f for f in _real(files_under(link)) if not (is_disposable and f.is_relative_to(folder)))
            self._hold(files, f"{result} links to them")
        if receipt is None:
            return
        for pattern in self._needs.from_launch_folder(receipt, receipt.identity.get("contents", ())):
            self._hold_matches(pattern, f"{result} has them as inputs")
        self._hold(_real(self._needs.from_launch_folder(receipt, receipt.reads.files)), f"{result} has read them")
        self._hold(_real(self._needs.outputs_of(receipt)), f"{result} has them as outputs")
        # A receipt names a need that it `uses` only by its stage, but has the digest of each file that it read there.
        for read in receipt.reads.files.items():
            self._spare(self._by_read.get(read, ()), f"{result} has read them")

    def _add_sweep(self, history: History) -> None:
        name, last = history.sweep.name, history.segments[-1]
        latest: dict[ResultId, Json] = {}
        for segment in history.segments:
            stages, results = _stages_of(segment), defaultdict(list)
            for entry in segment.stages.values():
                if folder := from_folder(self._root, entry):
                    self._hold_matches(folder, "they are in a `from` folder")
                elif (result := _result_of(entry)) in self._names:
                    latest[result] = stages.get(entry["stage"], {})
                    for trial in entry["run_ids"]:
                        results[trial, entry["stage"]].append(result)
            for entry in segment.stages.values() if results else ():
                if segment is last or _result_of(entry) in self._needs.results:
                    for need, globs in self._used_by(entry, stages.get(entry["stage"], {})):
                        used = {result for trial in entry["run_ids"] for result in results.get((trial, need), ())}
                        matching = (r for r in used if any(matches_any(file, globs) for file in self._names[r]))
                        self._spare(matching, f"the stage {entry['stage']} of {name} uses them")
        # A launch judges a result by its own globs, whatever the receipt says.
        for result, stage in latest.items():
            globs = _globs(stage.get("disposable"))
            if stage and not all(matches_any(file, globs) for file in self._names[result]):
                self._spare([result], f"{name} does not list them as disposable")
        for link in _links_in(history.sweep.folder):
            if _real_path(link).parent != self._root.results_folder:
                self._hold_matches(link, f"{self._root.relative(link)} links to them")
        self._add_unfinished(name, last)

    def _used_by(self, entry: StageEntry, stage: Json) -> Iterator[tuple[str, list[str]]]:
        """Globs in the folders of its needs. Where the config does not tell what it `uses`, that may be anything."""
        uses = stage["uses"] if isinstance(stage.get("uses"), dict) else {}
        yield from ((need, _globs(globs)) for need, globs in uses.items())
        yield from ((need, _globs(path)) for need, path in _IN_NEED.findall(json.dumps(stage, default=str)))
        receipt = self._receipts.get(result) if (result := _result_of(entry)) else None
        for need, key in receipt.identity.get("needs", {}).items() if receipt else ():
            if key.startswith("files:") and need not in uses:
                yield need, ["*"]

    def _add_unfinished(self, name: str, segment: Segment) -> None:
        """No receipt lists such a stage's inputs, so every path counts that its sweep names among results or trials."""
        root, entries = self._root, segment.stages.values()
        if not (unfinished := [entry for entry in entries if entry["state"] != "ok"]):
            return
        why = f"{name} has unfinished stages, and names them"
        # The project may have moved.
        bases = {Path(segment.header["launch_folder"]), Path.cwd()}
        for result in filter(None, map(_result_of, unfinished)):
            self._hold(_real(base / file for file in read_unfinished(root, result).files for base in bases), why)
        argv = [word for entry in unfinished for word in entry.get("args", ())]
        text = json.dumps([segment.header["recipe"], segment.header["trials"], argv], ensure_ascii=False)
        words = {*_PATH.findall(text.replace("\\n", " ").replace("\\", " ")), *argv}
        own = {str(root.folder / entry["path"]) for entry in entries if entry.get("path")}
        own.add(str(root.sweep(name).folder))
        for word in {form for named in words - own for form in (named, named.strip("[]"))}:
            for folder in bases:
                above = _real_path(folder / fixed_part(word)).parents
                if root.results_folder in above or root.sweeps_folder in above:
                    self._hold_matches(folder / word, why)

    def _hold_matches(self, pattern: Path, why: str) -> None:
        """As a launch reads an input: through links, and without the root if the input lies around it."""
        if pattern not in self._expanded:
            self._expanded.add(pattern)
            excluded = () if _real_path(pattern).is_relative_to(self._root.folder) else {self._root.folder}
            # The launch folder's own name may look like a glob.
            fixed = next(path for path in (pattern, *pattern.parents) if os.path.lexists(path))
            text = pattern if fixed == pattern else Path(glob.escape(str(fixed))) / pattern.relative_to(fixed)
            self._hold(_real(_matches(str(text), excluded)), why)

    def _hold(self, files: Iterable[Path], why: str) -> None:
        try:
            self._spare((self._owners[file] for file in files if file in self._owners), why)
        except PermissionError as error:
            self._spare(self._names, f"{error.filename} cannot be read, and may lead to them")

    def _spare(self, results: Iterable[ResultId], why: str) -> None:
        for result in results:
            self._reasons.setdefault(result, why)


def _stages_of(segment: Segment) -> dict[str, Json]:
    """A launch's stages as its config has them: before the axes, and with interpolations unresolved."""
    try:
        config = yaml.load(segment.paths.config.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        return {name: stage for name, stage in config["stages"].items() if isinstance(stage, dict)}
    except (OSError, yaml.YAMLError, KeyError, TypeError, AttributeError):
        return {}


def _globs(value: object) -> list[str]:
    """An interpolation may stand for anything."""
    items = value if isinstance(value, list) else [value] if value else []
    return [os.path.normpath(_INTERPOLATION.sub("*", str(item).removeprefix("${out:}/"))) for item in items]


def _result_of(entry: StageEntry) -> ResultId | None:
    return ResultId.parse(entry["result"]) if entry.get("result") else None


def _matches(pattern: str, excluded: Collection[Path]) -> Iterator[Path]:
    """Lazily, so that an error reaches whoever goes through them."""
    yield from (file for _, file in matching_files(pattern, excluded))


def _links_in(folder: Path) -> Iterator[Path]:
    return (path for path, status in walk(folder, lenient=True) if stat.S_ISLNK(status.st_mode))


def _real(paths: Iterable[Path]) -> Iterator[Path]:
    return map(_real_path, paths)


def _real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))
