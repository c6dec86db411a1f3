"""A sweep's record: for each segment, a header written once and a journal that the driver appends to."""

import functools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NotRequired, TypedDict, cast

from orchestrator.errors import UsageError
from orchestrator.records import (
    UNSETTLED,
    FinalStatus,
    HalvingProgress,
    Json,
    PlannedTrial,
    PruningVerdict,
    SegmentHeader,
    StageEntry,
    StageRow,
    SweepStatus,
)
from orchestrator.store.documents import read_document
from orchestrator.store.layout import ResultId, Root, SegmentPaths, SweepPaths
from orchestrator.store.metrics import is_number, latest_metrics
from orchestrator.store.receipts import Attempt, Receipt, read_attempt, read_verdict, receipt_damage
from orchestrator.store.salvage import journal_damage, salvage

REUSE = "reuse_artifact"
_encode = json.JSONEncoder(default=vars).encode


class StageUpdated(TypedDict):
    event: Literal["stage", "service"]
    id: str
    entry: StageEntry


class Launched(TypedDict):
    event: Literal["launched"]
    id: str
    attempt: Attempt


class Withdrawn(TypedDict):
    event: Literal["withdrawn"]
    attempt_id: str


class Ended(TypedDict):
    event: Literal["ended"]
    attempt: Attempt


class Suggested(TypedDict):
    event: Literal["suggested"]
    trials: list[PlannedTrial]
    amendments: dict[str, list[str]]
    recipe: NotRequired[Json]
    """With `search`, what `add` has made of the header's."""
    search: NotRequired[Json | None]


class Halved(TypedDict):
    event: Literal["halved"]
    halving: HalvingProgress


class Pruned(TypedDict):
    event: Literal["pruned"]
    verdict: PruningVerdict


class SearchFailed(TypedDict):
    event: Literal["search_failed"]
    why: str


class Notice(TypedDict):
    event: Literal["notice"]
    text: str


class Dashboard(TypedDict):
    event: Literal["dashboard"]
    address: str | None


class Finished(TypedDict):
    event: Literal["finished"]
    status: FinalStatus
    at: float


_Steered = Suggested | Halved | Pruned | SearchFailed
Event = StageUpdated | Launched | Withdrawn | Ended | _Steered | Notice | Dashboard | Finished
"""A line of a journal."""


@dataclass
class Segment:
    paths: SegmentPaths
    header: SegmentHeader
    stages: dict[str, StageEntry] = field(default_factory=dict)
    """Each stage's entry, by its id in this segment."""
    services: dict[str, StageEntry] = field(default_factory=dict)
    ended: list[Attempt] = field(default_factory=list)
    open_attempts: dict[str, tuple[str, Attempt]] = field(default_factory=dict)
    """The stage and attempt of each launch whose end has not been heard of."""
    pruned: list[PruningVerdict] = field(default_factory=list)
    """The verdicts of pruning that hold in this segment."""
    search_failure: str | None = None
    """Why the search gave up with some of its budget left."""
    notices: list[str] = field(default_factory=list)
    dashboard: str | None = None
    status: SweepStatus = "running"
    finished_at: float | None = None
    events: int = 0
    launched: set[str] = field(default_factory=set)
    """The id of every attempt that the journal knows of."""
    garbled_lines: list[int] = field(default_factory=list)
    damage: str | None = None
    """What is wrong with its journal. Its stages are then as their receipts show them."""

    def apply(self, event: Event) -> None:
        match event["event"]:
            case "stage":
                self.stages.setdefault(event["id"], {}).update(event["entry"])
            case "service":
                self.services.setdefault(event["id"], {}).update(event["entry"])
            case "launched":
                self.open_attempts[event["attempt"].id] = (event["id"], event["attempt"])
                self.launched.add(event["attempt"].id)
            case "withdrawn":
                self.open_attempts.pop(event["attempt_id"], None)
            case "ended":
                self.open_attempts.pop(event["attempt"].id, None)
                self.ended.append(event["attempt"])
                self.launched.add(event["attempt"].id)
            case "suggested":
                self._add_trials(event)
            case "halved":
                self.header["halving"] = event["halving"]
            case "pruned":
                self.pruned.append(event["verdict"])
            case "search_failed":
                self.search_failure = event["why"]
            case "notice":
                self.notices.append(event["text"])
            case "dashboard":
                self.dashboard = event["address"]
            case "finished":
                self.status, self.finished_at = event["status"], event["at"]
        self.events += 1

    def _add_trials(self, event: Suggested) -> None:
        header, ids = self.header, {trial["id"] for trial in event["trials"]}
        header["trials"] += event["trials"]
        if "carried" in header:
            header["carried"] = [trial for trial in header["carried"] if trial["id"] not in ids]
        if "recipe" in event:
            header["recipe"], header["search"] = event["recipe"], event["search"]
        header["recipe"]["amendments"].update(event["amendments"])


class Journal:
    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self._unwritten: list[str] = []

    def add(self, event: Event) -> None:
        self.segment.apply(event)
        self._unwritten.append(_encode(event) + "\n")

    def flush(self, *, durable: bool = False) -> None:
        if self._unwritten:
            with self.segment.paths.journal.open("a", encoding="utf-8") as file:
                file.write("".join(self._unwritten))
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            self._unwritten.clear()


@dataclass
class History:
    root: Root
    sweep: SweepPaths
    segments: list[Segment]

    @classmethod
    def load(cls, root: Root, name: str) -> "History":
        sweep = root.sweep(name)
        segments: list[Segment] = []
        for paths in reversed(sweep.segments()):
            segments.append(_load_segment(root, sweep, paths, segments[-1].header if segments else None))
        return cls(root, sweep, segments[::-1])

    @functools.cached_property
    def damage(self) -> list[str]:
        """A sentence on each damaged journal, and on each damaged receipt of a result that it has."""
        journals = [
            f"{segment.paths.journal} {segment.damage}, so that launch is known only from its receipts. Restore it. Or "
            f"launch the sweep again, which reuses its results, and then move {segment.paths.folder} away."
            for segment in self.segments
            if segment.damage
        ]
        finished = {
            entry["result"]: None
            for segment in self.segments
            for entry in segment.stages.values()
            if entry["state"] == "ok" and entry.get("result") and entry.get("path") == f"stages/{entry['result']}"
        }
        return [*journals, *filter(None, (receipt_damage(self.root, ResultId.parse(name)) for name in finished))]

    def attempts(self, *, last_is_live: bool = False) -> list[Attempt]:
        """Every ended attempt, in order. One whose driver died is looked up in what its guard wrote."""
        attempts = []
        for segment in self.segments:
            attempts += segment.ended
            if not (last_is_live and segment is self.segments[-1]):
                orphans = [attempt for _, attempt in segment.open_attempts.values()]
                found = [recorded_end(self.root, segment.paths, a) or _vanished(self.root, a) for a in orphans]
                attempts += sorted(filter(None, found), key=lambda a: a.finished_at or a.started_at)
        return attempts

    def all_results(self) -> Iterator[ResultId]:
        entries = (entry for segment in self.segments for entry in segment.stages.values())
        return (ResultId.parse(entry["result"]) for entry in entries if entry.get("result"))

    def results(
        self, *, last_segment_only: bool = False, finished: bool = False
    ) -> dict[tuple[str | None, str], ResultId]:
        """The result that each (trial, stage) was last bound to, or last had `finished`."""
        return {
            place: ResultId.parse(entry["result"])
            for segment in (self.segments[-1:] if last_segment_only else self.segments)
            for entry in segment.stages.values()
            if entry.get("result") and (entry["state"] == "ok" or not finished)
            for place in places_of(entry)
        }


def places_of(entry: StageEntry) -> list[tuple[str | None, str]]:
    """Each (trial, stage) that an entry stands for. The trial of a sweep stage is None."""
    return [(trial, entry["stage"]) for trial in (entry["run_ids"] if entry["scope"] == "trial" else [None])]


def launch_headers(root: Root, sweep: SweepPaths) -> list[SegmentHeader]:
    """Of all segments, in order, with the trials that were added while they ran."""
    headers = [(paths, header) for paths in sweep.segments() if (header := read_header(paths))]
    return [_load_segment(root, sweep, paths).header if _added_trials(paths) else header for paths, header in headers]


def _added_trials(paths: SegmentPaths) -> bool:
    """Far quicker than replaying the journal."""
    return paths.journal.is_file() and b'{"event": "suggested"' in paths.journal.read_bytes()


def read_header(paths: SegmentPaths) -> SegmentHeader | None:
    """None if it is missing or damaged."""
    header = read_document(paths.header) or {}
    return cast(SegmentHeader, header) if header.keys() >= SegmentHeader.__required_keys__ else None


def recorded_end(root: Root, segment: SegmentPaths, launched: Attempt) -> Attempt | None:
    if attempt := read_attempt(segment.attempt(launched.id)):
        return attempt
    verdict = read_verdict(root, ResultId.parse(launched.result))
    if isinstance(verdict, Receipt) and _names(verdict.attempt) == _names(launched):
        return verdict.attempt
    return None


def _names(attempt: Attempt) -> tuple[str, int, str]:
    return attempt.sweep, attempt.segment, attempt.id


def _vanished(root: Root, launched: Attempt) -> Attempt | None:
    if not (launched.log and (root.folder / launched.log).exists()):
        return None
    return replace(launched, reason="worker_lost", error_message="The driver died while it ran.")


def _load_segment(
    root: Root, sweep: SweepPaths, paths: SegmentPaths, following: SegmentHeader | None = None
) -> Segment:
    header = read_header(paths)
    if header is None:
        fault = "damaged" if paths.header.exists() else "missing"
        raise UsageError(f"{paths.header} is {fault}. Restore it, or move {paths.folder} away: no result is in it.")
    segment = Segment(paths, header)
    size = _size(paths.journal)
    _replay(segment)
    counts = (h.get("journal_events", {}) if h else {} for h in (header, following))
    at_start, at_next = (count.get(str(paths.number), 0) for count in counts)
    # The last line may go. A journal that grew meanwhile is being written, and has only been read too early.
    if (damage := journal_damage(sweep, segment, max(at_start, at_next - 1))) and _size(paths.journal) == size:
        segment.damage = damage
        salvage(root, sweep, segment)
    _believe_receipts(root, segment)
    return segment


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _believe_receipts(root: Root, segment: Segment) -> None:
    """A stage may have finished although the journal does not say so."""
    paths, succeeded = segment.paths, {attempt.result for attempt in segment.ended if attempt.reason is None}
    for entry in segment.stages.values():
        if entry["state"] in UNSETTLED and (name := entry.get("result")) and (segment.damage or name in succeeded):
            verdict = read_verdict(root, ResultId.parse(name))
            entry.update(finished_entry(root, verdict) if isinstance(verdict, Receipt) else {})
    for stage_id, launched in segment.open_attempts.values():
        ended = recorded_end(root, paths, launched)
        if ended and isinstance(receipt := read_verdict(root, ResultId.parse(ended.result)), Receipt):
            segment.stages[stage_id].update(finished_entry(root, receipt))


def finished_entry(root: Root, receipt: Receipt) -> StageEntry:
    """What a stage's entry says once it has a result."""
    return {
        **attempt_entry(receipt.attempt),
        "state": "ok",
        "path": root.relative(root.result_folder(receipt.result)),
        "figures": receipt.figures,
    }


def metrics_path(entry: StageEntry | StageRow) -> str | None:
    """The file of a stage's metrics by step. Records may name it only if the stage has chosen its own."""
    return entry.get("metrics") or (f"{entry['path']}/metrics.jsonl" if entry.get("path") else None)


def spent_so_far(root: Root, entry: StageEntry) -> float | None:
    """What a stage that has no result says that it has paid."""
    path = metrics_path(entry)
    dollars = (latest_metrics(root.folder / path) or {}).get("cost_usd") if path else None
    return dollars if is_number(dollars) else None


def attempt_entry(attempt: Attempt) -> StageEntry:
    return {
        "attempt": attempt.number,
        "result": attempt.result,
        "args": attempt.args,
        "overrides": attempt.overrides,
        "log": attempt.log,
        "host": attempt.host,
        "gpus": attempt.gpus,
        "gpu_share": attempt.gpu_share,
        "grew_from": attempt.grew_from,
        "saved_seconds": attempt.saved_seconds,
        "parts": attempt.parts or None,
        "started_at": attempt.started_at,
        "elapsed_seconds": attempt.elapsed_seconds,
        "error_message": attempt.error_message,
        "failure_analysis": attempt.failure_analysis,
    }


def _replay(segment: Segment) -> None:
    if not segment.paths.journal.is_file():
        return
    with segment.paths.journal.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                event = json.loads(line)
                if "attempt" in event:
                    event["attempt"] = Attempt.from_json(event["attempt"])
                segment.apply(event)
            except (ValueError, KeyError, TypeError, AttributeError):
                # A line that a crash or a full disk tore has no end.
                if line.endswith(b"\n") and line.strip():
                    segment.garbled_lines.append(number)
