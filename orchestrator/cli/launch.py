"""The verbs that start from a config: a launch (`+sweep=NAME`), `rerun` and `accept`."""

import argparse
import os

from orchestrator.api import Sweep
from orchestrator.cli import operations
from orchestrator.cli.terminal import Terminal
from orchestrator.errors import UsageError
from orchestrator.plan.config_files import ConfigFiles
from orchestrator.program import PROGRAM
from orchestrator.run.accepting import accept_results
from orchestrator.run.launch import Ending, Launch
from orchestrator.store.layout import Root

EXIT_CODES: dict[Ending, int] = {"ok": 0, "failed": 1, "cancelled": 130, "submitted": 0, "requeued": os.EX_TEMPFAIL}


def sweep_of(arguments: argparse.Namespace) -> Sweep:
    choices = [word for word in arguments.overrides if word.lstrip("+").startswith("sweep=")]
    if len(choices) != 1:
        sweeps = ", ".join(ConfigFiles({}).options("sweep"))
        raise UsageError(f"Name one sweep: {PROGRAM} +sweep=NAME. There are: {sweeps}. For more, add --help.")
    overrides = [word for word in arguments.overrides if word not in choices]
    return Sweep(choices[0].partition("=")[2], overrides, root=arguments.root or None)


def launch_of(arguments: argparse.Namespace) -> Launch:
    return operations.launch_of(sweep_of(arguments))


def run(arguments: argparse.Namespace) -> int:
    status, _ = operations.run(sweep_of(arguments), arguments.command_line, detach=arguments.detach)
    return EXIT_CODES[status]


def rerun(arguments: argparse.Namespace) -> int:
    request = Root.at(arguments.root), arguments.name, arguments.overrides, arguments.trial, arguments.force
    status, _ = operations.rerun(*request, arguments.command_line, detach=arguments.detach)
    return EXIT_CODES[status]


def accept(arguments: argparse.Namespace) -> int:
    terminal = Terminal()
    outcomes = list(accept_results(Root.at(arguments.root), arguments.name, arguments.stage, arguments.trial))
    for is_kept, words in outcomes:
        terminal.line(words, "bold red" if is_kept is False else None)
    if not outcomes:
        terminal.line(f"No finished result of {arguments.stage} is out of date, so there is nothing to accept.")
    elif any(is_kept for is_kept, _ in outcomes):
        terminal.line("What was built on it is kept too. The next launch or rerun shows it as it is now.")
    return int(any(is_kept is False for is_kept, _ in outcomes))
