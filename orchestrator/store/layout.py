"""Every path under an output root, and the links from trials to their results."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.errors import UsageError, near_match
from orchestrator.records import ArchiveRecord
from orchestrator.store.documents import read_list


class _Child:
    """A fixed path below its owner's `folder`, read as an attribute."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, owner: "Root | SweepPaths | SegmentPaths", _: type) -> Path:
        return owner.folder / self._name


@dataclass(frozen=True, order=True)
class ResultId:
    stage: str
    key: str
    generation: int = 1

    def __str__(self) -> str:
        return f"{self.stage}-{self.key}" + (f".{self.generation}" if self.generation > 1 else "")

    @classmethod
    def parse(cls, text: str) -> "ResultId":
        stage, _, rest = text.rpartition("-")
        key, _, generation = rest.partition(".")
        return cls(stage, key, int(generation or 1))

    def in_generation(self, generation: int) -> "ResultId":
        return replace(self, generation=generation)


@dataclass(frozen=True)
class SegmentPaths:
    folder: Path

    header = _Child("segment.json")
    config = _Child("config.yaml")
    journal = _Child("journal.jsonl")
    trials = _Child("trials.json")
    cancel_requests = _Child("cancel")
    addition_requests = _Child("add")
    stop_requests = _Child("stop")
    attempts = _Child("attempts")
    services = _Child("services")

    @property
    def number(self) -> int:
        return int(self.folder.name)

    def was_opened(self) -> bool:
        """A launch that died before it wrote its header ran nothing. One that did more has lost its header."""
        # A bundle also has logs of sweeps that it does not hold, with no config beside them.
        if self.header.exists() or (self.config.exists() and any(self.attempts.glob("*"))):
            return True
        return self.journal.is_file() and b'{"event": "finished"' in self.journal.read_bytes()

    def log(self, attempt_id: str) -> Path:
        return self.attempts / f"{attempt_id}.log"

    def attempt(self, attempt_id: str) -> Path:
        return self.attempts / f"{attempt_id}.json"


@dataclass(frozen=True)
class SweepPaths:
    folder: Path

    manifest = _Child("status.json")
    report = _Child("report.html")
    lock = _Child(".lock")
    trials = _Child("trials")
    ray_log = _Child("ray.log")
    driver_log = _Child("driver.log")
    submission = _Child("slurm.json")

    @property
    def name(self) -> str:
        return self.folder.name

    def job_log(self, job: str) -> Path:
        return self.folder / f"slurm-{job}.log"

    def segment(self, number: int) -> SegmentPaths:
        return SegmentPaths(self.folder / "segments" / str(number))

    def segments(self) -> list[SegmentPaths]:
        numbers = sorted(int(folder.name) for folder in self.folder.glob("segments/*") if folder.name.isdecimal())
        return [segment for segment in map(self.segment, numbers) if segment.was_opened()]


@dataclass(frozen=True)
class Root:
    folder: Path

    database = _Child("orchestrator.db")
    database_lock = _Child("locks/database")
    digest_cache = _Child(".digests.json")
    catalog = _Child("catalog.json")
    catalog_lock = _Child("locks/catalog")
    pins = _Child("pins.json")
    archives = _Child("archives.json")
    bundles = _Child("archive")
    origin = _Child("bundle.json")
    """Only a bundle has one."""
    housekeeping_lock = _Child("locks/housekeeping")
    removal_lock = _Child("locks/removal")
    results_folder = _Child("stages")
    sweeps_folder = _Child("sweeps")
    receipts_folder = _Child("receipts")
    notes_folder = _Child("notes")

    @classmethod
    def at(cls, path: str | Path) -> "Root":
        return cls(Path(path).expanduser().resolve())

    def result_folder(self, result: ResultId) -> Path:
        return self.results_folder / str(result)

    def receipt(self, result: ResultId) -> Path:
        return self.receipts_folder / f"{result}.json"

    def note(self, result: ResultId, kind: str) -> Path:
        """What has been learnt about a result beside its receipt."""
        return self.notes_folder / f"{result}.{kind}"

    def result_lock(self, result: ResultId) -> Path:
        return self.folder / "locks" / str(result)

    def sweep(self, name: str) -> SweepPaths:
        return SweepPaths(self.sweeps_folder / name)

    def sweeps(self) -> list[SweepPaths]:
        return [sweep for path in sorted(self.folder.glob("sweeps/[!.]*")) if (sweep := SweepPaths(path)).segments()]

    def read_archives(self) -> list[ArchiveRecord]:
        types = {"id": str, "bundle": str, "sweeps": list, "results": list, "finished_at": object}
        return read_list(self.archives, "archives", types)

    def launched_sweep(self, name: str) -> SweepPaths:
        if "/" in name.rstrip("/"):
            raise UsageError(f"{name} is a path. Give the sweep's name, and its root with --root.")
        if self.sweep(name).segments():
            return self.sweep(name)
        for record in reversed(self.read_archives()):
            if name in record["sweeps"]:
                raise UsageError(f"The sweep {name} was archived. Open it with --root {self.folder / record['bundle']}")
        hint = near_match(name, [sweep.name for sweep in self.sweeps()]) or " Is --root right?"
        raise UsageError(f"No sweep named {name!r} has been launched in {self.folder}.{hint}")

    def relative(self, path: Path) -> str:
        """How records name a path, so that the root can be moved. `root.folder / text` is the inverse."""
        return str(path.relative_to(self.folder) if path.is_relative_to(self.folder) else path)


def link_result(sweep: SweepPaths, trial: str, stage: str, folder: Path) -> None:
    link = sweep.trials / trial / stage
    target = Path(os.path.relpath(folder, link.parent))
    if link.is_symlink():
        if link.readlink() == target:
            return
        link.unlink()
    link.parent.mkdir(parents=True, exist_ok=True)
    # A copy of the root may have turned the link into a folder, and that is not ours to delete.
    with contextlib.suppress(FileExistsError):
        link.symlink_to(target)


def drop_links_except(sweep: SweepPaths, wanted: Collection[tuple[str, str]]) -> None:
    """So that no link leads to a result of an earlier config."""
    for trial in sweep.trials.glob("*/"):
        for link in trial.iterdir():
            if (trial.name, link.name) not in wanted and link.is_symlink():
                link.unlink()
        with contextlib.suppress(OSError):
            trial.rmdir()
