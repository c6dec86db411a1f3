"""`pin`: mark trials as references, take the mark away, or list the marked ones."""

import argparse
from pathlib import Path

from orchestrator.cli.indexes import refresh_indexes
from orchestrator.cli.terminal import Terminal
from orchestrator.cli.words import Place
from orchestrator.errors import UsageError, near_match
from orchestrator.store.catalog import experiment_id
from orchestrator.store.housekeeping import housekeeping
from orchestrator.store.layout import Root
from orchestrator.store.manifest import current_manifest
from orchestrator.store.pins import add_pins, read_pins, write_pins
from orchestrator.store.ranking import select_trials, stages_by_trial


def main(arguments: argparse.Namespace) -> int:
    root, terminal = Root.at(arguments.root), Terminal()
    if arguments.name is None:
        if arguments.remove or arguments.trial:
            raise UsageError("--remove and --trial need the name of a sweep.")
        _list_pins(root, terminal)
        return 0
    sweep, _, trial = arguments.name.partition("/")
    patterns = [*arguments.trial, *([trial] if trial else [])]
    if not (arguments.remove and root.pins.exists()):
        root.launched_sweep(sweep)
    with housekeeping(root, terminal.line):
        trials = _unpin(root, sweep, patterns) if arguments.remove else _pin(root, sweep, patterns, terminal)
    for name in trials:
        terminal.line(f"{'Unpinned' if arguments.remove else 'Pinned'} {experiment_id(sweep, name)}")
    refresh_indexes(root, terminal)
    return 0


def _pin(root: Root, sweep: str, patterns: list[str], terminal: Terminal) -> list[str]:
    manifest = current_manifest(root, root.launched_sweep(sweep))
    chosen = select_trials(manifest["trials"], patterns)
    stages = stages_by_trial(manifest["stages"])
    completed = [trial for trial in chosen if trial in manifest["completed_run_ids"]]
    if not completed:
        raise UsageError(f"Only completed trials can be pinned, and none of these is. See `status {sweep}`.")
    if gone := [s["path"] for trial in completed for s in stages[trial].values() if not Path(s["path"]).exists()]:
        raise UsageError(f"{gone[0]} is gone, so there is nothing to keep. `rerun {sweep}` makes it again.")
    add_pins(root, manifest, completed)
    if left_out := [trial for trial in chosen if trial not in completed]:
        terminal.line(f"Not completed, so not pinned: {', '.join(left_out)}", "yellow")
    return completed


def _unpin(root: Root, sweep: str, patterns: list[str]) -> list[str]:
    pins = read_pins(root)
    pinned = [{"id": pin["trial"]} for pin in pins if pin["sweep"] == sweep]
    if not pinned:
        raise UsageError(f"No trial of {sweep} is pinned.{near_match(sweep, {pin['sweep']: 0 for pin in pins})}")
    trials = select_trials(pinned, patterns)
    write_pins(root, [pin for pin in pins if pin["sweep"] != sweep or pin["trial"] not in trials])
    return trials


def _list_pins(root: Root, terminal: Terminal) -> None:
    pins, place = read_pins(root), Place(root.folder, "", Path.cwd())
    for pin in pins:
        terminal.line(pin["experiment_id"], "bold")
        for path in pin["paths"]:
            terminal.line(f"    {place.path(path)}")
    if not pins:
        terminal.line(f"Nothing is pinned in {root.folder}.")
