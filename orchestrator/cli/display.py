"""Runs a launch, and shows it from its first notice to its summary."""

import contextlib
import os
import sys
import time
from pathlib import Path

from rich.live import Live

from orchestrator.cli.board import Board
from orchestrator.cli.following import Follower, print_commands
from orchestrator.cli.summary import print_summary
from orchestrator.cli.terminal import Place, Terminal
from orchestrator.formatting import counted, duration, stage_name
from orchestrator.records import Manifest, StageEntry
from orchestrator.redaction import secret_values
from orchestrator.run.guard.diagnosis import last_lines
from orchestrator.run.keys.graph import Graph
from orchestrator.run.launch import Ending, Launch
from orchestrator.run.recording.recorder import Transition
from orchestrator.store.manifest import current_manifest

_LOG_LINES = 10


class LaunchDisplay:
    """What a launch prints while it runs: a live board in a terminal, and elsewhere one plain line for each event."""

    def __init__(self, place: Place, secrets: list[str]) -> None:
        self.terminal = Terminal()
        self._place = place
        self._secrets = secrets
        self._live: Live | None = None

    def begin(self) -> None:
        """Called after any detaching, when it is clear where the output goes."""
        self.terminal = Terminal()
        if self.terminal.is_interactive:
            self._live = Live(console=self.terminal, auto_refresh=False, transient=True)
            self._live.start()

    def end(self) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()
            self._live = None

    def notice(self, text: str) -> None:
        self.terminal.line(text)

    def stage(self, transition: Transition, entry: StageEntry) -> None:
        if self._live is None or transition in ("failed", "retrying"):
            details = {"waiting": entry.get("queue_reason"), "ready": entry.get("address")}
            details |= dict.fromkeys(("ok", "stopped"), duration(entry.get("elapsed_seconds")))
            detail = entry.get("error_message") if transition in ("failed", "retrying") else details.get(transition)
            line = f"{time.strftime('%H:%M:%S')} {transition:9} {stage_name(entry)}" + (f": {detail}" if detail else "")
            self.terminal.line(line, {"failed": "bold red", "retrying": "yellow"}.get(transition))
        if transition == "failed":
            self._explain(entry)

    def refresh(self, manifest: Manifest) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.update(Board(manifest, fit_screen=True), refresh=True)

    def _explain(self, entry: StageEntry) -> None:
        if log := entry.get("log"):
            for line in last_lines(self._place.root / log, self._secrets)[-_LOG_LINES:]:
                self.terminal.line(f"    | {line[:400]}", "dim")
            self.terminal.line(f"    Log:   {self._place.path(log)}")
        self.terminal.line(f"    Cause: {entry.get('failure_analysis')}")
        if "address" not in entry:  # What follows for a service shows in its users.
            self.terminal.line(f"    Next:  {self._place.command('rerun')}")


def describe_work(graph: Graph) -> str:
    nodes, to_run = graph.own_nodes(), len(graph.to_run())
    trials, stages = counted(len(graph.plan.trials), "trial"), counted(len(nodes), "distinct stage")
    finished, pruned = sum(n.finished for n in nodes), sum(not n.finished and graph.is_pruned(n) for n in nodes)
    rest = f", {pruned} pruned" if pruned else ""
    return f"{graph.plan.settings.name}: {trials}, {stages}: {to_run} to run, {finished} up to date{rest}."


def run_and_report(
    launch: Launch, graph: Graph, command_line: list[str], cwd: Path, *, detach: bool
) -> tuple[Ending, Manifest]:
    place = Place(launch.root.folder, launch.sweep.name, cwd)
    variables = {name for node in graph.to_run() for name in node.spec.variables()}
    display = LaunchDisplay(place, secret_values(also=variables))
    display.notice(describe_work(graph))
    if launch.submits(graph):
        return _submit(launch, graph, command_line, display, place, detach=detach)

    def when_started() -> None:
        if detach and launch.has_work(graph):
            _detach(launch, display, place)
        display.begin()

    try:
        result = launch.run(graph, command_line, display, when_started)
    finally:
        display.end()
    if result.status == "requeued":
        return result.status, result.manifest
    display.terminal.line()
    display.terminal.show(Board(result.manifest, fit_screen=True))
    print_summary(display.terminal, result.manifest, place)
    return result.status, result.manifest


def _submit(
    launch: Launch, graph: Graph, command_line: list[str], display: LaunchDisplay, place: Place, *, detach: bool
) -> tuple[Ending, Manifest]:
    submission, manifest = launch.submit(graph, command_line, display)
    log = place.path(launch.sweep.job_log(submission.job))
    display.notice(f"Submitted Slurm job {submission.job}. Its output goes to {log}.")
    if detach:
        print_commands(display.terminal, place)
        return "submitted", manifest
    display.notice("Ctrl-C cancels it. If this terminal is closed, it goes on.")
    status = Follower(launch.root, launch.sweep, submission, place).follow()
    return status, current_manifest(launch.root, launch.sweep)


def _detach(launch: Launch, display: LaunchDisplay, place: Place) -> None:
    """Only the child returns. It takes over the sweep's lock and its Ray."""
    log = os.open(launch.sweep.driver_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    sys.stdout.flush()
    detached, tell_parent = os.pipe()
    if os.fork():
        os.close(tell_parent)
        os.read(detached, 1)  # Until the child has left this terminal's session.
        display.notice(f"Running in the background. Its output goes to {place.path(launch.sweep.driver_log)}.")
        print_commands(display.terminal, place)
        os._exit(0)
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    for descriptor in (log, detached, tell_parent):
        os.close(descriptor)
