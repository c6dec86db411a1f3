"""`status.json`: a projection of a sweep's history."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, TypeVar, cast

from orchestrator.records import (
    UNENDED,
    UNSETTLED,
    CommandRow,
    Manifest,
    PartRow,
    Pruning,
    SearchProgress,
    ServiceRow,
    StageEntry,
    StageRow,
    Standings,
    SweepHeader,
)
from orchestrator.store.coordination import is_held, read_note
from orchestrator.store.damage import damage_since
from orchestrator.store.documents import SCHEMA_VERSION, read_document, replace_document
from orchestrator.store.gates import BUILT_IN_GATES, gate
from orchestrator.store.history import REUSE, History, Segment, metrics_path, spent_so_far
from orchestrator.store.layout import ResultId, Root, SweepPaths
from orchestrator.store.metrics import is_number, sentences_at
from orchestrator.store.ranking import best_trial, deciding_gates, judged_trials, ranked_trials, settings_of
from orchestrator.store.receipts import Attempt
from orchestrator.store.submissions import with_job
from orchestrator.store.whole_sweep import all_that_stands, entries_of

# Python indents JSON ten times slower than it writes it flat, and nobody reads a manifest this long by eye.
_MOST_STAGES_INDENTED = 300
_Record = TypeVar("_Record", Manifest, CommandRow, StageRow, Pruning)


def project(history: History, live: Mapping[str, StageEntry] | None = None) -> Manifest:
    """`live` holds what only a running driver knows about its stages, such as why they wait."""
    root, segment = history.root, history.segments[-1]
    header = segment.header
    entries = [entry | (live or {}).get(stage_id, {}) for stage_id, entry in segment.stages.items()]
    launched = entries_of({trial["id"] for trial in header["trials"]}, entries) if header.get("carried") else entries
    attempts = history.attempts(last_is_live=live is not None)
    manifest: Manifest = {
        **_shared_keys(Manifest, header),
        **_standings(root, header, launched),
        "schema_version": SCHEMA_VERSION,
        "status": segment.status,
        "started_at": history.segments[0].header["started_at"],
        "finished_at": segment.finished_at,
        "commands": [row for attempt in attempts for row in _commands(root, attempt)],
        "services": [_service(root, entry | (live or {}).get(name, {})) for name, entry in segment.services.items()],
        "sweep": history.sweep.name,
        "root": str(root.folder),
        "segment": segment.paths.number,
        "segment_started_at": header["started_at"],
        "dashboard": segment.dashboard if segment.status == "running" else None,
        "require_of": header.get("require_of", "all"),
        "notices": segment.notices,
        "search": _search(segment),
        "pruned": [_shared_keys(Pruning, verdict) for verdict in segment.pruned],
    }
    if whole := all_that_stands(history, entries):
        manifest["whole_sweep"] = standings = _standings(root, *whole)
        judged = judged_trials(header["average_over"], standings["trials"], {trial["id"] for trial in header["trials"]})
        manifest["deciding_gates"] = standings["deciding_gates"] = deciding_gates(header, judged, whole[1])
    else:
        del manifest["whole_sweep"]
    return manifest


def _standings(root: Root, header: SweepHeader, entries: list[StageEntry]) -> Standings:
    trials = ranked_trials(header, entries)
    completed = [trial["id"] for trial in trials if trial["state"] == "ok"]
    gates = {name: gate(name, entries, set(completed)) for name in (*BUILT_IN_GATES, *header["require"])}
    stages = [_stage(root, entry) for entry in entries]
    costs = [cost for stage in stages if (cost := stage["cost_usd"]) is not None]
    best = best_trial(header, trials)
    return {
        "model_sweep": [model for model in dict.fromkeys(trial["model_id"] for trial in trials) if model is not None],
        "improved": gates["improved"],
        "anti_hacking_passed": gates["anti_hacking_passed"],
        "completed_run_ids": completed,
        "cost_usd": round(sum(costs), 6) if costs and is_number(sum(costs)) else None,
        "best_run_id": best["id"] if best else None,
        "required_gates": {name: gates[name] for name in header["require"]},
        "deciding_gates": deciding_gates(header, trials, entries),
        "trials": trials,
        "stages": stages,
    }


def write_manifest(sweep: SweepPaths, manifest: Manifest) -> None:
    replace_document(sweep.manifest, manifest, indent=2 if len(manifest["stages"]) <= _MOST_STAGES_INDENTED else None)


def said_by_stages(manifest: Manifest, name: Literal["alerts", "highlights"]) -> list[tuple[StageRow, str]]:
    """The `alerts` or `highlights` of all finished stages. The sweep's own stages and the best trial's come first."""
    stages = [stage for stage in manifest["stages"] if stage["state"] == "ok"]
    stages.sort(key=lambda stage: (stage["scope"] != "sweep", manifest["best_run_id"] not in stage["run_ids"]))
    return [(stage, sentence) for stage in stages for sentence in sentences_at(stage["result"], name)]


def overridden_stages(manifest: Manifest) -> dict[str, list[str]]:
    """The trials in which a rerun's overrides applied, under words such as `sft ran with sft.batch_size=2`."""
    trials: dict[str, list[str]] = {}
    for stage in manifest["stages"]:
        if stage["overrides"]:
            trials.setdefault(f"{stage['stage']} ran with {' '.join(stage['overrides'])}", []).extend(stage["run_ids"])
    return trials


def is_starting(sweep: SweepPaths) -> bool:
    """A launch has the sweep's lock, and has not opened its segment yet."""
    return is_held(sweep.lock) and (read_note(sweep.lock) or {}).get("starting", False)


def started_sweep(root: Root, name: str, *, wait: bool) -> SweepPaths:
    """With `wait`, a launch that is starting first gets to open its segment."""
    while wait and is_starting(root.sweep(name)):
        time.sleep(0.05)
    return root.launched_sweep(name)


def current_manifest(root: Root, sweep: SweepPaths) -> Manifest:
    """The manifest as of now: `interrupted` if the driver has died, and true to a root that has moved."""
    # In this order, a driver that ends between the two reads is not taken for dead.
    alive = _is_driven(sweep)
    manifest = cast(Manifest | None, read_document(sweep.manifest))
    here = (str(root.folder), sweep.segments()[-1].number)
    fresh = manifest and (manifest.get("root"), manifest.get("segment")) == here
    whole = manifest.get("whole_sweep") if manifest else None
    is_freed = whole and not all(Path(s["path"] or "").exists() for s in whole["stages"] if s["state"] == "ok")
    if manifest and fresh and (alive or not (manifest["status"] in UNENDED or is_freed)):
        return manifest if alive else _with_notices(manifest, damage_since(root, sweep, manifest))
    history = History.load(root, sweep.name)
    segment = history.segments[-1]
    if segment.status == "running" and _is_driven(sweep):
        return project(history, live={})
    if segment.status == "running":
        segment.status = "interrupted"
        for entry in segment.stages.values():
            if entry["state"] in UNSETTLED:
                entry.update({"state": "pending", "cost_usd": spent_so_far(root, entry)})
        for entry in segment.services.values():
            if entry["state"] in UNSETTLED:
                entry.update({"state": "cancelled", "address": None})
    projected = project(history)
    if manifest and "lead" in manifest and not is_freed and manifest["segment"] == projected["segment"]:
        projected["lead"] = manifest["lead"]
    return with_job(sweep, _with_notices(projected, history.damage))


def _with_notices(manifest: Manifest, more: list[str]) -> Manifest:
    return {**manifest, "notices": list(dict.fromkeys([*manifest["notices"], *more]))}


def _is_driven(sweep: SweepPaths) -> bool:
    return is_held(sweep.lock) and not is_starting(sweep)


def _search(segment: Segment) -> SearchProgress | None:
    header = segment.header
    if not (search := header.get("search")):
        return None
    added = [point for addition in header["recipe"].get("added", ()) for point in addition["points"]]
    first = halving["rounds"][0]["trials"] if (halving := header.get("halving")) and halving["rounds"] else None
    own = (t for t in header["trials"] if not any(point.items() <= t["params"].items() for point in added))
    used = len({settings_of(header, trial) for trial in own if first is None or trial["id"] in first})
    return {"method": search["method"], "budget": search["trials"], "used": used, "failure": segment.search_failure}


def _shared_keys(kind: type[_Record], source: Mapping[str, object]) -> _Record:
    """A record with the values that `source` has under the same names, and None for the rest."""
    return cast(_Record, {name: source.get(name) for name in kind.__annotations__})


def _commands(root: Root, attempt: Attempt) -> Iterator[CommandRow]:
    result, args = ResultId.parse(attempt.result), attempt.args
    whole: CommandRow = {
        **_shared_keys(CommandRow, vars(attempt)),
        "args": [*args[:2], _absolute(root, args[2]) or ""] if args[0] == REUSE else args,
        "stage": result.stage,
        "key": result.key,
        "generation": result.generation,
        "attempt": attempt.number,
        "log": _absolute(root, attempt.log),
        "nodes": attempt.nodes,
    }
    if not attempt.parts:
        yield whole
    for rank, part in enumerate(_parts(root, attempt.parts)):
        yield {**whole, **part, "part": rank, "started_at": part["started_at"] or attempt.started_at}


def _parts(root: Root, parts: list[PartRow]) -> list[PartRow]:
    return [{**part, "log": _absolute(root, part["log"])} for part in parts]


def _stage(root: Root, entry: StageEntry) -> StageRow:
    result = ResultId.parse(entry["result"]) if entry.get("result") else None
    cost = (entry.get("figures") or {}).get("cost_usd", entry.get("cost_usd"))
    return {
        **_shared_keys(StageRow, entry),
        "key": result.key if result else None,
        "generation": result.generation if result else None,
        "reused": entry.get("reused", False),
        "path": _absolute(root, entry.get("path")),
        "log": _absolute(root, entry.get("log")),
        "parts": _parts(root, parts) if (parts := entry.get("parts")) else None,
        "metrics": _absolute(root, metrics_path(entry)),
        "result": entry.get("figures"),
        "cost_usd": cost if is_number(cost) else None,
    }


def _service(root: Root, entry: StageEntry) -> ServiceRow:
    return {**_stage(root, entry), "address": entry.get("address")}


def _absolute(root: Root, path: str | None) -> str | None:
    return path if path is None or path.startswith("/") else f"{root.folder}/{path}"
