"""What a segment records about its launch."""

import importlib.metadata
import json
import platform
import subprocess
import time
from dataclasses import asdict
from pathlib import Path

from orchestrator.plan.plan import Trial
from orchestrator.records import HalvingProgress, PlannedTrial, SegmentHeader, SweepHeader
from orchestrator.run.keys.graph import Graph
from orchestrator.store.ranking import stages_by_trial, trial_state
from orchestrator.store.whole_sweep import with_carried_trials

_LIBRARIES = ("sweep-orchestrator", "ray", "hydra-core", "omegaconf", "torch", "transformers", "peft", "vllm")


def trial_rows(trials: list[Trial]) -> list[PlannedTrial]:
    planned = [{"id": trial.id, "params": trial.params, "model_id": trial.labels["model_id"]} for trial in trials]
    # An axis may hold inf, which is not JSON.
    rows: list[PlannedTrial] = json.loads(json.dumps(planned), parse_constant=str)
    return rows


def sweep_header(graph: Graph) -> SweepHeader:
    """The part of the header that ranks and labels the trials."""
    plan, settings = graph.plan, graph.plan.settings

    def label(name: str) -> str | None:
        return ",".join(dict.fromkeys(filter(None, (trial.labels[name] for trial in plan.trials)))) or None

    header: SweepHeader = {
        "trials": trial_rows(plan.trials),
        "metric": settings.metric,
        "goal": settings.goal,
        "average_over": list(settings.average_over),
        "require": list(settings.require),
        "require_of": settings.require_of,
        "budget": label("budget"),
        "device": label("device"),
        "training_mode": label("training_mode"),
        "artifact_repo_id": label("artifact_repo_id"),
        "caveat": label("caveat"),
    }
    if graph.carried:
        last = with_carried_trials(graph.history.segments[-1].header)["trials"]
        header |= {"carried": trial_rows(graph.carried), "order": [trial["id"] for trial in last]}
        header["group_size"] = plan.group_size
    return header


def segment_header(graph: Graph, command_line: list[str], halving: HalvingProgress | None) -> SegmentHeader:
    plan, root = graph.plan, graph.history.root
    return {
        "started_at": time.time(),
        "command_line": command_line,
        "launch_folder": str(Path.cwd()),
        "root": str(root.folder),
        "host": platform.node(),
        "git_commit": _git("rev-parse", "HEAD"),
        "git_dirty": None if (changes := _git("status", "--porcelain", "-uno")) is None else bool(changes),
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _LIBRARIES}},
        **sweep_header(graph),
        "search": plan.settings.search.model_dump() if plan.settings.search else None,
        "halving": halving,
        "recipe": asdict(plan.invocation),
        "journal_events": {},
        "forced": graph.forced,
        "standing": _standing(graph),
    }


def _standing(graph: Graph) -> dict[str, int]:
    if not graph.rerun or not graph.forced:
        return {}
    last = graph.history.segments[-1]
    ended = stages_by_trial(last.stages.values())
    whole = {trial for trial, stages in ended.items() if trial_state(stages) == "ok"}
    standing = {trial: number for trial, number in last.header.get("standing", {}).items() if trial not in whole}
    present = (trial for trial in graph.rerun.trials if trial in graph.by_trial)
    forced = (trial for trial in present if not graph.by_trial[trial].keys().isdisjoint(graph.rerun.force))
    return standing | {trial: last.paths.number for trial in forced if trial in whole}


def _git(*arguments: str) -> str | None:
    try:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None
