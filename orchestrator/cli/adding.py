"""`add`: more trials for a sweep, given to its driver if it is running, and launched if not."""

import argparse
import os
import time
from pathlib import Path

from orchestrator.cli.display import LaunchDisplay, describe_work, run_and_report
from orchestrator.cli.launch import EXIT_CODES
from orchestrator.cli.terminal import Place, Terminal
from orchestrator.errors import UsageError
from orchestrator.formatting import counted
from orchestrator.plan.additions import with_addition
from orchestrator.plan.plan import Invocation
from orchestrator.records import AdditionAnswer
from orchestrator.run.rerun import RerunRequest
from orchestrator.store.coordination import Lock, is_held, request_addition, take_answer
from orchestrator.store.history import History
from orchestrator.store.layout import Root, SweepPaths
from orchestrator.store.manifest import started_sweep
from orchestrator.store.submissions import job_words, live_job

_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 15


def add(arguments: argparse.Namespace) -> int:
    root, terminal, cwd = Root.at(arguments.root), Terminal(), Path.cwd()
    while is_held((sweep := started_sweep(root, arguments.name, wait=True)).lock):
        if answer := _ask_driver(sweep, arguments.overrides, terminal):
            if answer["error"]:
                raise UsageError(answer["error"])
            for text in answer["lines"]:
                terminal.line(text)
            return 0
    live = live_job(sweep)
    request = RerunRequest.continuing(root, sweep.name, live[0]) if live else RerunRequest(root, sweep.name, [], [], [])
    segments = History.load(root, sweep.name).segments
    if (invocation := with_addition(segments[-1].header, arguments.overrides)) is None:
        terminal.line(f"{sweep.name} has all of that already.")
        if segments[-1].status != "ok" and not live:
            terminal.line(f"To finish it: {Place(root.folder, sweep.name, cwd).command('rerun')}")
        return 0
    if live:
        if _add_to_queued(request, invocation, len(segments), arguments.command_line):
            return 0
        os.chdir(cwd)
        return add(arguments)
    with request.launch(invocation) as launch:
        launch.lock()
        if len(sweep.segments()) != len(segments):
            raise UsageError(f"{sweep.name} was launched meanwhile. Run this command again.")
        status, _ = run_and_report(launch, request.graph(launch), arguments.command_line, cwd, detach=arguments.detach)
    return EXIT_CODES[status]


def _add_to_queued(request: RerunRequest, invocation: Invocation, segments: int, words: list[str]) -> bool:
    """False if the job has started or ended meanwhile."""
    with request.launch(invocation, while_queued=True) as launch:
        if (lock := Lock.acquire(launch.sweep.lock, patience=1)) is None:
            return False
        with lock:
            launch.adopt(lock)
            if len(launch.sweep.segments()) != segments or (live := live_job(launch.sweep)) is None:
                return False
            graph, display = request.graph(launch), LaunchDisplay(Place(launch.root.folder, launch.sweep.name), [])
            known = {trial["id"] for trial in graph.history.segments[-1].header["trials"]}
            launch.extend_queued(graph, words, display, live[0])
    if added := [trial.id for trial in graph.plan.trials if trial.id not in known]:
        display.notice(f"Added {counted(len(added), 'trial')}: {', '.join(added)}.")
    display.notice(f"{describe_work(graph)} {job_words(live[0].job, live[1])}")
    return True


def _ask_driver(sweep: SweepPaths, overrides: list[str], terminal: Terminal) -> AdditionAnswer | None:
    """None if its launch ends without an answer, as one does whose trials are over."""
    segment = sweep.segments()[-1]
    request, due = request_addition(segment, overrides), time.monotonic() + _PATIENCE_SECONDS
    try:
        while is_held(sweep.lock) and sweep.segments()[-1] == segment:
            if answer := take_answer(request):
                return answer
            if time.monotonic() >= due:
                terminal.line(f"Waiting for {sweep.name}. If its trials are over, these start once it has ended.")
                due = float("inf")
            time.sleep(_POLL_SECONDS)
        return take_answer(request)
    finally:
        request.unlink(missing_ok=True)
