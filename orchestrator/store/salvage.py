"""Tells a damaged journal from one that a crash ended, and makes up for it from what else its launch left behind."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from orchestrator.records import UNSETTLED, FinalStatus, Scope, StageEntry
from orchestrator.store.documents import read_document
from orchestrator.store.layout import ResultId, Root, SweepPaths
from orchestrator.store.receipts import Attempt, Receipt, read_attempt, read_verdict

if TYPE_CHECKING:
    from orchestrator.store.history import Segment

_ATTEMPT_FILE = re.compile(r"(.+-[0-9a-f]{16}(?:\.\d+)?-\d+)\.(?:log|json)")


def journal_damage(sweep: SweepPaths, segment: "Segment", expected_events: int) -> str | None:
    """What is wrong with the journal. A crash only takes its end, after which nothing was launched or recorded."""
    if not segment.paths.journal.is_file():
        return "is missing"
    if segment.garbled_lines:
        return f"is garbled in line {segment.garbled_lines[0]}"
    if not segment.stages:
        return "is empty"
    entered = {trial for entry in segment.stages.values() for trial in entry.get("run_ids", ())}
    lacks_trials = bool(entered) and any(trial["id"] not in entered for trial in segment.header["trials"])
    lacks_lines = segment.events < expected_events or not all(map(_is_whole, segment.stages.values()))
    if lacks_trials or lacks_lines or _unknown_attempts(segment) or _ended_unrecorded(sweep, segment):
        return "is cut short"
    return None


def salvage(root: Root, sweep: SweepPaths, segment: "Segment") -> None:
    """Enters the results that attempts and links lead to. Their receipts then say which have finished."""
    segment.stages = {name: entry for name, entry in segment.stages.items() if _is_whole(entry)}
    segment.open_attempts = {name: pair for name, pair in segment.open_attempts.items() if pair[0] in segment.stages}
    places = {
        (entry["stage"], trial): name
        for name, entry in segment.stages.items()
        for trial in (entry["run_ids"] if entry["scope"] == "trial" else [None])
    }

    def enter(result: ResultId, scope: Scope, trials: list[str]) -> StageEntry:
        owners = [(result.stage, trial) for trial in (trials if scope == "trial" else [None])]
        name = next((places[owner] for owner in owners if owner in places), str(result))
        places.update(dict.fromkeys(owners, name))
        entry = segment.stages.setdefault(name, {"stage": result.stage, "scope": scope, "state": "pending"})
        entry["run_ids"] = list(dict.fromkeys([*entry.get("run_ids", ()), *trials]))
        entry.update({"result": str(result), "path": root.relative(root.result_folder(result))})
        return entry

    found = filter(None, (_recorded(root, sweep, segment, name) for name in _unknown_attempts(segment)))
    for attempt in sorted(found, key=lambda attempt: attempt.started_at):
        if attempt.service:
            segment.ended.append(attempt)
            continue
        result = ResultId.parse(attempt.result)
        receipt = read_verdict(root, result)
        for_sweep = isinstance(receipt, Receipt) and "the trials" in receipt.identity.get("needs", ())
        entry = enter(result, "sweep" if for_sweep or (result.stage, None) in places else "trial", attempt.run_ids)
        entry["state"] = "failed" if attempt.reason and not isinstance(receipt, Receipt) else "pending"
        segment.ended.append(attempt)
    trials = [trial["id"] for trial in segment.header["trials"]]
    if segment.paths == sweep.segments()[-1]:  # The links are the last launch's.
        for trial in trials:
            for folder in map(Path.resolve, sweep.trials.joinpath(trial).glob("*")):
                if folder.parent == root.results_folder and _ATTEMPT_FILE.fullmatch(f"{folder.name}-1.log"):
                    enter(ResultId.parse(folder.name), "trial", [trial])
    _enter_the_unknown(segment, trials, places)


def _enter_the_unknown(segment: "Segment", trials: list[str], places: Collection[tuple[str, str | None]]) -> None:
    """So that a trial does not pass for complete because its unfinished stages were forgotten."""
    ranked_by = (segment.header["metric"] or "").partition(".")[0]
    for stage in sorted({*(stage for stage, trial in places if trial), ranked_by} - {""}) or ["unknown"]:
        if lacking := [trial for trial in trials if (stage, trial) not in places]:
            segment.stages[f"{stage}:lost"] = {"stage": stage, "scope": "trial", "run_ids": lacking, "state": "pending"}


def _is_whole(entry: StageEntry) -> bool:
    return {"stage", "scope", "run_ids", "state"} <= entry.keys()


def _unknown_attempts(segment: "Segment") -> set[str]:
    """A launch is in the journal before its attempt can write anything."""
    matches = (_ATTEMPT_FILE.fullmatch(path.name) for path in segment.paths.attempts.glob("[!.]*"))
    return {match[1] for match in matches if match} - segment.launched


def _recorded(root: Root, sweep: SweepPaths, segment: "Segment", name: str) -> Attempt | None:
    if attempt := read_attempt(segment.paths.attempt(name)):
        return attempt
    receipt = read_verdict(root, ResultId.parse(name.rpartition("-")[0]))
    is_ours = isinstance(receipt, Receipt) and (receipt.attempt.sweep, receipt.attempt.id) == (sweep.name, name)
    return receipt.attempt if isinstance(receipt, Receipt) and is_ours else None


def _ended_unrecorded(sweep: SweepPaths, segment: "Segment") -> bool:
    """The manifest has seen stages end that the journal has not."""
    if segment.status != "running":
        return False
    manifest = read_document(sweep.manifest) or {}
    if manifest.get("segment") != segment.paths.number or manifest.get("status") not in get_args(FinalStatus):
        return False
    seen = sum(stage["state"] not in UNSETTLED for stage in manifest["stages"])
    return seen > sum(entry["state"] not in UNSETTLED for entry in segment.stages.values())
