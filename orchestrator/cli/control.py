"""`logs` and `cancel`: follow or stop a sweep from another terminal, wherever its driver runs."""

import argparse
import sys
import time
from pathlib import Path

from orchestrator.cli.following import cancel_queued
from orchestrator.errors import UsageError, near_match
from orchestrator.formatting import counted, stage_name
from orchestrator.records import UNENDED, UNSETTLED, Manifest, StageRow
from orchestrator.store.coordination import request_cancel
from orchestrator.store.layout import Root
from orchestrator.store.manifest import current_manifest, started_sweep
from orchestrator.store.ranking import select_trials

_FOLLOW_SECONDS = 0.25
_CHUNK_BYTES = 1 << 20
_POLL_SECONDS = 0.2


def logs(arguments: argparse.Namespace) -> int:
    root = Root.at(arguments.root)
    sweep, printer = started_sweep(root, arguments.name, wait=arguments.follow), _Printer()
    said = None
    while True:
        manifest = current_manifest(root, sweep)
        stages = _chosen(manifest, arguments.stage, arguments.trial)
        for stage in stages:
            for rank, part in enumerate(stage.get("parts") or ()):
                if part["log"]:
                    printer.print_new(Path(part["log"]), f"{stage_name(stage)} part {rank}")
            if stage["log"] and not stage.get("parts"):
                printer.print_new(Path(stage["log"]), stage_name(stage) if len(stages) > 1 else None)
        if manifest["status"] == "queued" and manifest["notices"][-1:] != said:
            said = manifest["notices"][-1:]
            print(*said, file=sys.stderr)
        unsettled = manifest["status"] in UNENDED and any(stage["state"] in UNSETTLED for stage in stages)
        if not (arguments.follow and unsettled):
            break
        time.sleep(_FOLLOW_SECONDS)
    if not any(stage["log"] for stage in stages):
        print("None of these stages has run a command.", file=sys.stderr)
    return 0


def _chosen(manifest: Manifest, name: str | None, patterns: list[str]) -> list[StageRow]:
    rows = [*manifest["stages"], *manifest.get("services", ())]
    names = dict.fromkeys(stage["stage"] for stage in rows)
    if name is not None and name not in names:
        raise UsageError(f"{manifest['sweep']} has no stage {name!r}.{near_match(name, names)}")
    trials = set(select_trials(manifest["trials"], patterns))
    return [
        stage
        for stage in rows
        if name in (None, stage["stage"]) and (not patterns or trials.intersection(stage["run_ids"]))
    ]


class _Printer:
    def __init__(self) -> None:
        self._offsets: dict[Path, int] = {}
        self._last: Path | None = None

    def print_new(self, log: Path, title: str | None) -> None:
        if not log.exists():
            return
        out = sys.stdout.buffer
        # Only as far as it reaches now, so that a stage that never stops printing does not hide the others.
        offset, end = self._offsets.get(log, 0), log.stat().st_size
        if title and offset < end and log != self._last:
            out.write(b"\n" * bool(self._last) + f"==> {title} <==\n".encode())
            self._last = log
        with log.open("rb") as file:
            file.seek(offset)
            while offset < end and (chunk := file.read(min(_CHUNK_BYTES, end - offset))):
                offset += out.write(chunk)
        self._offsets[log] = offset
        out.flush()


def cancel(arguments: argparse.Namespace) -> int:
    root = Root.at(arguments.root)
    sweep = started_sweep(root, arguments.name, wait=True)
    manifest = current_manifest(root, sweep)
    trials = select_trials(manifest["trials"], arguments.trial)
    if manifest["status"] not in UNENDED:
        print(f"{sweep.name} is not running: it is {manifest['status']}.")
        return 0
    what, chosen = (counted(len(trials), "trial"), trials) if arguments.trial else (sweep.name, None)
    print(f"Cancelling {what}." + " Running commands get their grace." * (manifest["status"] == "running"), flush=True)
    asked = None  # A Slurm job may start, or be requeued, meanwhile.
    while manifest["status"] in UNENDED:
        if manifest["status"] == "queued":
            if cancel_queued(root, sweep, chosen) and chosen:
                break
        elif asked != manifest["segment"]:
            request_cancel(sweep.segment(asked := manifest["segment"]), chosen)
        elif chosen and not _has_own_work(manifest, set(chosen)):
            break
        time.sleep(_POLL_SECONDS)
        manifest = current_manifest(root, sweep)
    print(f"Stopped {what}." if manifest["status"] in UNENDED else f"{sweep.name} has ended: {manifest['status']}.")
    return 0


def _has_own_work(manifest: Manifest, trials: set[str]) -> bool:
    """A stage that other trials need goes on."""
    stages = [stage for stage in manifest["stages"] if stage["scope"] == "trial" and stage["state"] in UNSETTLED]
    return any(trials.issuperset(stage["run_ids"]) for stage in stages)
