"""`plan`: what a launch would run or reuse, and why."""

import argparse
import shlex

from orchestrator.cli.run import describe_work, launch_of
from orchestrator.cli.terminal import Terminal
from orchestrator.cli.words import stage_name
from orchestrator.plan.resources import describe_amounts
from orchestrator.run.findings import findings_of, to_heed
from orchestrator.run.graph import Node


def main(arguments: argparse.Namespace) -> int:
    with launch_of(arguments) as launch:
        graph = launch.graph(launch.plan())
    terminal = Terminal()
    for text in graph.plan.notices:
        terminal.line(text)
    terminal.line(f"Trials: {', '.join(trial.id for trial in graph.plan.trials)}")
    for node in graph.all_nodes():
        name = stage_name(graph.entry(node))
        if node.finished:
            terminal.line(f"reuse {name}: {node.spec.stand_in or node.bound.result}", "green")
        elif graph.is_pruned(node):
            terminal.line(f"skip  {name}: pruned", "blue")
        else:
            terminal.line(f"run   {name}: {_why(node)} ({describe_amounts(node.spec.resources.amounts())})", "yellow")
            terminal.line(f"        {shlex.join(node.spec.argv())}", "dim")
            for finding in findings_of(graph, node):
                if finding.kind == "note":
                    terminal.line(f"        {finding.text}")
                elif finding.kind == "warning":
                    terminal.line(f"        Warning: {finding.text}", "red")
    for text in to_heed(graph, "warning"):
        terminal.line(f"Warning: {text}", "red")
    for text in to_heed(graph, "refusal"):
        terminal.line(f"A launch would be refused. {text}", "bold red")
    terminal.line(describe_work(graph), "bold")
    return 0


def _why(node: Node) -> str:
    if node.binding:
        return node.binding.why
    return "follows " + (", ".join(name for name, need in node.needs.items() if not need.finished) or "all trials")
