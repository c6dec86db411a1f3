"""`python -m orchestrator +sweep=NAME`."""

import argparse
import os
import sys
from pathlib import Path

from orchestrator.cli.board import Board
from orchestrator.cli.main import PROGRAM
from orchestrator.cli.progress import Progress
from orchestrator.cli.summary import print_summary
from orchestrator.cli.words import Place, counted
from orchestrator.errors import UsageError
from orchestrator.plan.config_files import ConfigFiles
from orchestrator.plan.environment import secret_values
from orchestrator.plan.plan import Recipe
from orchestrator.run.graph import Graph
from orchestrator.run.launch import Launch
from orchestrator.store.layout import Root

_EXIT_CODES = {"ok": 0, "failed": 1, "cancelled": 130}


def main(arguments: argparse.Namespace) -> int:
    with launch_of(arguments) as launch:
        plan = launch.plan()
        launch.lock()
        return run_and_report(launch, launch.graph(plan), arguments, Path.cwd())


def launch_of(arguments: argparse.Namespace) -> Launch:
    choices = [word for word in arguments.overrides if word.lstrip("+").startswith("sweep=")]
    if len(choices) != 1:
        sweeps = ", ".join(ConfigFiles({}).options("sweep"))
        raise UsageError(f"Name one sweep: {PROGRAM} +sweep=NAME. There are: {sweeps}. For more, add --help.")
    name = choices[0].partition("=")[2].removeprefix("sweeps/").removesuffix(".yaml").removesuffix(".yml")
    recipe = Recipe(name, [word for word in arguments.overrides if word not in choices])
    return Launch(recipe, Root.at(arguments.root) if arguments.root else None)


def describe_work(graph: Graph) -> str:
    nodes, to_run = graph.all_nodes(), len(graph.to_run())
    trials, stages = counted(len(graph.plan.trials), "trial"), counted(len(nodes), "distinct stage")
    finished, pruned = sum(n.finished for n in nodes), sum(not n.finished and graph.is_pruned(n) for n in nodes)
    rest = f", {pruned} pruned" if pruned else ""
    return f"{graph.plan.settings.name}: {trials}, {stages}: {to_run} to run, {finished} up to date{rest}."


def run_and_report(launch: Launch, graph: Graph, arguments: argparse.Namespace, cwd: Path) -> int:
    place = Place(launch.root.folder, launch.sweep.name, cwd)
    progress = Progress(place, secret_values(also={name for node in graph.to_run() for name in node.spec.variables()}))
    progress.notice(describe_work(graph))

    def when_started() -> None:
        if arguments.detach and launch.has_work(graph):
            _detach(launch, progress, place)
        progress.begin()

    try:
        ending = launch.run(graph, arguments.command_line, progress, when_started)
    finally:
        progress.end()
    progress.terminal.line()
    progress.terminal.show(Board(ending.manifest, fit_screen=True))
    print_summary(progress.terminal, ending.manifest, place)
    return _EXIT_CODES[ending.status]


def _detach(launch: Launch, progress: Progress, place: Place) -> None:
    """Only the child returns. It takes over the sweep's lock and its Ray."""
    log = os.open(launch.sweep.driver_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    sys.stdout.flush()
    detached, tell_parent = os.pipe()
    if os.fork():
        os.close(tell_parent)
        os.read(detached, 1)  # Until the child has left this terminal's session.
        progress.notice(f"Running in the background. Its output goes to {place.path(launch.sweep.driver_log)}.")
        for verb, *more in (("status", "--watch"), ("logs", "--follow"), ("cancel",)):
            progress.notice(f"    {place.command(verb, *more)}")
        os._exit(0)
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    for descriptor in (log, detached, tell_parent):
        os.close(descriptor)
