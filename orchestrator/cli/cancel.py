"""`cancel`: ask a sweep's driver, wherever it runs, to stop."""

import argparse
import time

from orchestrator.cli.words import counted
from orchestrator.store.documents import Json
from orchestrator.store.layout import Root
from orchestrator.store.manifest import current_manifest, wait_until_started
from orchestrator.store.ranking import UNSETTLED, select_trials
from orchestrator.store.requests import request_cancel

_POLL_SECONDS = 0.2


def main(arguments: argparse.Namespace) -> int:
    root = Root.at(arguments.root)
    wait_until_started(root.sweep(arguments.name))
    sweep = root.launched_sweep(arguments.name)
    manifest = current_manifest(root, sweep)
    trials = select_trials(manifest["trials"], arguments.trial)
    if manifest["status"] != "running":
        print(f"{sweep.name} is not running: it is {manifest['status']}.")
        return 0
    request_cancel(sweep.segment(manifest["segment"]), trials if arguments.trial else None)
    what = counted(len(trials), "trial") if arguments.trial else sweep.name
    print(f"Cancelling {what}. Running commands get their grace.", flush=True)
    while manifest["status"] == "running" and (not arguments.trial or _has_own_work(manifest, set(trials))):
        time.sleep(_POLL_SECONDS)
        manifest = current_manifest(root, sweep)
    print(f"Stopped {what}." if manifest["status"] == "running" else f"{sweep.name} has ended: {manifest['status']}.")
    return 0


def _has_own_work(manifest: Json, trials: set[str]) -> bool:
    """A stage that other trials need goes on."""
    stages = [stage for stage in manifest["stages"] if stage["scope"] == "trial" and stage["state"] in UNSETTLED]
    return any(trials.issuperset(stage["run_ids"]) for stage in stages)
