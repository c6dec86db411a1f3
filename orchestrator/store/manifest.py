"""`status.json`: a projection of a sweep's history."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from orchestrator.records import Json
from orchestrator.store.coordination import is_held, read_note
from orchestrator.store.documents import SCHEMA_VERSION, read_document, replace_document
from orchestrator.store.history import REUSE, History, Segment, metrics_path, spent_so_far
from orchestrator.store.layout import ResultId, Root, SweepPaths
from orchestrator.store.metrics import is_number, sentences_at
from orchestrator.store.ranking import BUILT_IN_GATES, UNSETTLED, best_trial, gate, ranked_trials, settings_of
from orchestrator.store.receipts import Attempt

# Python indents JSON ten times slower than it writes it flat, and nobody reads a manifest this long by eye.
_MOST_STAGES_INDENTED = 300
_STAGE_FIELDS = (
    "attempt args overrides resources host gpus started_at elapsed_seconds progress "
    "queue_reason runs_ahead error_message failure_analysis"
)


def project(history: History, live: Mapping[str, Json] | None = None) -> Json:
    """`live` holds what only a running driver knows about its stages, such as why they wait."""
    root, segment = history.root, history.segments[-1]
    header = segment.header
    entries = [{**entry, **(live or {}).get(stage_id, {})} for stage_id, entry in segment.stages.items()]
    trials = ranked_trials(header, entries)
    completed = [trial["id"] for trial in trials if trial["state"] == "ok"]
    gates = {name: gate(name, entries, set(completed)) for name in (*BUILT_IN_GATES, *header["require"])}
    stages = [_stage(root, entry) for entry in entries]
    costs = [stage["cost_usd"] for stage in stages if stage["cost_usd"] is not None]
    return {
        "schema_version": SCHEMA_VERSION,
        "status": segment.status,
        "started_at": history.segments[0].header["started_at"],
        "finished_at": segment.finished_at,
        "commands": [_command(root, attempt) for attempt in history.attempts(last_is_live=live is not None)],
        "artifact_repo_id": header["artifact_repo_id"],
        "training_mode": header["training_mode"],
        "model_sweep": _distinct(trial["model_id"] for trial in trials),
        **{name: gates[name] for name in BUILT_IN_GATES},
        "completed_run_ids": completed,
        "sweep": history.sweep.name,
        "root": str(root.folder),
        "segment": segment.paths.number,
        "segment_started_at": header["started_at"],
        "budget": header["budget"],
        "device": header["device"],
        "dashboard": segment.dashboard if segment.status == "running" else None,
        "metric": header["metric"],
        "goal": header["goal"],
        "average_over": header["average_over"],
        "cost_usd": round(sum(costs), 6) if costs else None,
        "best_run_id": (best_trial(header, trials) or {}).get("id"),
        "required_gates": {name: gates[name] for name in header["require"]},
        "caveat": header.get("caveat"),
        "notices": segment.notices,
        "search": _search(segment),
        "pruned": [{name: v[name] for name in ("trials", "step", "value", "place", "of")} for v in segment.pruned],
        "trials": trials,
        "stages": stages,
    }


def write_manifest(sweep: SweepPaths, manifest: Json) -> None:
    replace_document(sweep.manifest, manifest, indent=2 if len(manifest["stages"]) <= _MOST_STAGES_INDENTED else None)


def said_by_stages(manifest: Json, name: str) -> list[tuple[Json, str]]:
    """The `alerts` or `highlights` of all finished stages. The sweep's own stages and the best trial's come first."""
    stages = [stage for stage in manifest["stages"] if stage["state"] == "ok"]
    stages.sort(key=lambda stage: (stage["scope"] != "sweep", manifest["best_run_id"] not in stage["run_ids"]))
    return [(stage, sentence) for stage in stages for sentence in sentences_at(stage["result"], name)]


def is_starting(sweep: SweepPaths) -> bool:
    """A launch has the sweep's lock, and has not opened its segment yet."""
    return is_held(sweep.lock) and (read_note(sweep.lock) or {}).get("starting", False)


def wait_until_started(sweep: SweepPaths) -> None:
    while is_starting(sweep):
        time.sleep(0.05)


def current_manifest(root: Root, sweep: SweepPaths) -> Json:
    """The manifest as of now: `interrupted` if the driver has died, and true to a root that has moved."""
    # In this order, a driver that ends between the two reads is not taken for dead.
    alive = _is_driven(sweep)
    manifest = read_document(sweep.manifest)
    fresh = manifest and manifest["root"] == str(root.folder) and manifest["segment"] == sweep.segments()[-1].number
    if manifest and fresh and (alive or manifest["status"] != "running"):
        return manifest
    history = History.load(root, sweep.name)
    segment = history.segments[-1]
    if segment.status == "running" and _is_driven(sweep):
        return project(history, live={})
    if segment.status == "running":
        segment.status = "interrupted"
        for entry in segment.stages.values():
            if entry["state"] in UNSETTLED:
                entry.update(state="pending", cost_usd=spent_so_far(root, entry))
    return project(history)


def _is_driven(sweep: SweepPaths) -> bool:
    return is_held(sweep.lock) and not is_starting(sweep)


def _search(segment: Segment) -> Json | None:
    header = segment.header
    if not (search := header.get("search")):
        return None
    used = len({settings_of(header, trial) for trial in header["trials"]})
    return {"method": search["method"], "budget": search["trials"], "used": used, "failure": segment.search_failure}


def _command(root: Root, attempt: Attempt) -> Json:
    result = ResultId.parse(attempt.result)
    args = attempt.args
    if args[0] == REUSE:
        args = [*args[:2], _absolute(root, args[2]) or ""]
    return {
        "args": args,
        "returncode": attempt.returncode,
        "elapsed_seconds": attempt.elapsed_seconds,
        "stage": result.stage,
        "key": result.key,
        "generation": result.generation,
        "run_ids": attempt.run_ids,
        "segment": attempt.segment,
        "attempt": attempt.number,
        "reason": attempt.reason,
        "log": _absolute(root, attempt.log),
        "started_at": attempt.started_at,
        "finished_at": attempt.finished_at,
        "host": attempt.host,
        "gpus": attempt.gpus,
        "gpu_share": attempt.gpu_share,
        "error_message": attempt.error_message,
        "failure_analysis": attempt.failure_analysis,
    }


def _stage(root: Root, entry: Json) -> Json:
    result = ResultId.parse(entry["result"]) if entry.get("result") else None
    cost = (entry.get("figures") or {}).get("cost_usd", entry.get("cost_usd"))
    return {
        **{name: entry[name] for name in ("stage", "scope", "run_ids", "state")},
        "key": result and result.key,
        "generation": result and result.generation,
        "reused": entry.get("reused", False),
        "path": _absolute(root, entry.get("path")),
        "log": _absolute(root, entry.get("log")),
        "metrics": _absolute(root, metrics_path(entry)),
        "result": entry.get("figures"),
        "cost_usd": cost if is_number(cost) else None,
        **{name: entry.get(name) for name in _STAGE_FIELDS.split()},
    }


def _absolute(root: Root, path: str | None) -> str | None:
    return path if path is None or path.startswith("/") else f"{root.folder}/{path}"


def _distinct(values: Iterable[Any]) -> list[Any]:
    return [value for value in dict.fromkeys(values) if value is not None]
