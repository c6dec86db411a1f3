"""What a `Sweep` does, in this process. The verbs call these, and so does the child process of the Python API."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.api import Sweep
from orchestrator.cli import control
from orchestrator.cli.display import run_and_report
from orchestrator.plan.config_files import ConfigFiles
from orchestrator.plan.hidden_urls import hidden_in_override
from orchestrator.plan.plan import Invocation
from orchestrator.records import Manifest
from orchestrator.run.launch import Ending, Launch
from orchestrator.run.rerun import RerunRequest
from orchestrator.store.layout import Root

if TYPE_CHECKING:
    from orchestrator.run.preview_records import Preview


def launch_of(sweep: Sweep) -> Launch:
    return Launch(Invocation(sweep.name, _without_urls(sweep.overrides)), Root(sweep.root) if sweep.root else None)


def plan(sweep: Sweep) -> "Preview":
    from orchestrator.run.preview import preview

    with launch_of(sweep) as launch:
        return preview(launch, launch.graph(launch.plan()))


def run(sweep: Sweep, command_line: list[str], *, detach: bool = False) -> tuple[Ending, Manifest]:
    with launch_of(sweep) as launch:
        planned = launch.plan()
        launch.lock()
        return run_and_report(launch, launch.graph(planned), _without_urls(command_line), sweep.cwd, detach=detach)


def rerun(
    root: Root,
    name: str,
    overrides: Sequence[str],
    trials: Sequence[str],
    force: Sequence[str],
    command_line: list[str],
    *,
    detach: bool = False,
) -> tuple[Ending, Manifest]:
    cwd = Path.cwd()  # The request moves to the folder of the launch.
    request = RerunRequest(root, name, _without_urls(overrides), list(trials), list(force))
    with request.launch() as launch:
        launch.lock()
        return run_and_report(launch, request.graph(launch), _without_urls(command_line), cwd, detach=detach)


def cancel(root: Root, name: str) -> None:
    control.cancel(argparse.Namespace(root=root.folder, name=name, trial=[]))


def locate(sweep: Sweep) -> tuple[Root, str]:
    """A sweep whose file is gone, or that `sweep.name` named, is found by its name in the root alone."""
    if not sweep.overrides and not ConfigFiles({}).exists(f"sweep/{sweep.name}"):
        return Root.at(sweep.root or "outputs"), sweep.name
    with launch_of(sweep) as launch:
        return launch.root, launch.sweep.name


def _without_urls(words: Sequence[str]) -> list[str]:
    """Only the process that hides a URL of `sweep.notify` can send to it, so the API's caller leaves that to this."""
    return list(map(hidden_in_override, words))
