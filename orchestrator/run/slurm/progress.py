"""Whether a run of a job has brought its sweep any further."""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from orchestrator.records import StageEntry
from orchestrator.store.digests import digest_of
from orchestrator.store.history import metrics_path
from orchestrator.store.layout import Root
from orchestrator.store.metrics import latest_metrics, read_tail
from orchestrator.store.submissions import Submission

_NUMBERED = re.compile(r"(?i)(?:checkpoint|ckpt|step|epoch|iter(?:ation)?)[-_=]?(\d{1,9})(?!\d)")
_MOST_FILES, _TAIL_BYTES = 2000, 1 << 16
_MOST_DOUBTFUL_RUNS = 3


@dataclass(frozen=True)
class Progress:
    marks: dict[str, float]
    """How many stages have ended, and the step of each unfinished one that has steps."""
    files: str
    """A digest of the files of those that have none. Writing the same again does not change it."""


def note_start(record: Submission, now: Progress) -> None:
    record.marks |= {name: max(mark, record.marks.get(name, 0)) for name, mark in now.marks.items()}
    record.files = list(dict.fromkeys([*record.files, now.files]))


def why_hopeless(record: Submission, now: Progress, *, had_its_time: bool) -> str | None:
    """At a run's end. It must beat all earlier runs, or a stage that starts from nothing each time would pass."""
    is_further = any(mark > record.marks.get(name, 0) for name, mark in now.marks.items())
    has_new_files = now.files not in record.files
    note_start(record, now)
    record.doubtful_runs = 0 if is_further else record.doubtful_runs + 1
    if had_its_time and not (is_further or has_new_files):
        return (
            "made no progress within its time limit: no stage ended, and none came further than before. So it is not "
            "requeued. Raise cluster.slurm.time, or have the stage save on SIGTERM and go on from there."
        )
    if record.doubtful_runs >= _MOST_DOUBTFUL_RUNS:
        return (
            f"made no progress that could be seen in {record.doubtful_runs} runs: no stage ended, and none showed a "
            "higher `step` in its metrics, or a checkpoint with a higher number. So it is not requeued."
        )
    return None


def progress_of(root: Root, entries: Iterable[StageEntry]) -> Progress:
    marks, files = {"ended": 0.0}, {}
    for entry in entries:
        if entry["state"] in ("ok", "failed", "pruned"):
            marks["ended"] += 1
        elif entry.get("result") and entry.get("path"):
            # A lost attempt's files go on in the next generation.
            name, folder = entry["result"].partition(".")[0], root.folder / entry["path"]
            paths = _files_in(folder)
            steps = [int(n) for path in paths for n in _NUMBERED.findall(str(path.relative_to(folder)))]
            if row := latest_metrics(root.folder / (metrics_path(entry) or "")):
                marks[f"{name} metrics"] = row["step"]
            if steps:
                marks[f"{name} checkpoint"] = max(steps)
            if paths and not row and not steps:
                files[name] = [_summary(path, folder) for path in paths]
    return Progress(marks, digest_of(sorted(files.items())))


def _files_in(folder: Path) -> list[Path]:
    found = sorted(Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in found[-_MOST_FILES:] if path.is_file()]


def _summary(path: Path, folder: Path) -> list[object]:
    with contextlib.suppress(OSError):
        return [str(path.relative_to(folder)), path.stat().st_size, digest_of(read_tail(path, _TAIL_BYTES).hex())]
    return []
