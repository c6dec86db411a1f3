"""What a segment records about its launch."""

import importlib.metadata
import json
import platform
import subprocess
import time
from dataclasses import asdict
from pathlib import Path

from orchestrator.plan.plan import Plan
from orchestrator.records import PlannedTrial, SegmentHeader, SweepHeader
from orchestrator.store.layout import Root

_LIBRARIES = ("sweep-orchestrator", "ray", "hydra-core", "omegaconf", "torch", "transformers", "peft", "vllm")


def trial_rows(plan: Plan) -> list[PlannedTrial]:
    trials = [{"id": trial.id, "params": trial.params, "model_id": trial.labels["model_id"]} for trial in plan.trials]
    # An axis may hold inf, which is not JSON.
    rows: list[PlannedTrial] = json.loads(json.dumps(trials), parse_constant=str)
    return rows


def sweep_header(plan: Plan) -> SweepHeader:
    """The part of the header that ranks and labels the trials."""
    settings = plan.settings

    def label(name: str) -> str | None:
        return ",".join(dict.fromkeys(filter(None, (trial.labels[name] for trial in plan.trials)))) or None

    return {
        "trials": trial_rows(plan),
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


def segment_header(plan: Plan, root: Root, command_line: list[str]) -> SegmentHeader:
    return {
        "started_at": time.time(),
        "command_line": command_line,
        "launch_folder": str(Path.cwd()),
        "root": str(root.folder),
        "host": platform.node(),
        "git_commit": _git("rev-parse", "HEAD"),
        "git_dirty": None if (changes := _git("status", "--porcelain", "-uno")) is None else bool(changes),
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _LIBRARIES}},
        **sweep_header(plan),
        "search": plan.settings.search.model_dump() if plan.settings.search else None,
        "recipe": asdict(plan.invocation),
    }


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
