"""`rerun`: finish what failed or never ran."""

import argparse
from pathlib import Path

from orchestrator.cli.run import run_and_report
from orchestrator.run.rerun import RerunRequest
from orchestrator.store.layout import Root


def main(arguments: argparse.Namespace) -> int:
    cwd = Path.cwd()
    request = RerunRequest(
        Root.at(arguments.root), arguments.name, arguments.overrides, arguments.trial, arguments.force
    )
    with request.launch() as launch:
        launch.lock()
        return run_and_report(launch, request.graph(launch), arguments, cwd)
