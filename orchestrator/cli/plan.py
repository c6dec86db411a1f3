"""The verb `plan`."""

import argparse
import shlex

from orchestrator.cli.launch import describe_work, launch_of
from orchestrator.cli.terminal import Terminal
from orchestrator.errors import UsageError
from orchestrator.formatting import stage_name
from orchestrator.run.explanations import growth_words
from orchestrator.run.keys.graph import Node
from orchestrator.run.keys.growing import Chains
from orchestrator.run.launch import finding_lines, findings_of, notices_of_checks


def plan(arguments: argparse.Namespace) -> int:
    with launch_of(arguments) as launch:
        graph = launch.graph(launch.plan())
        refusals = finding_lines(graph, "refusal")
        try:
            launch.cluster.refuse_impossible(node.spec for node in graph.to_run() if node.spec.services)
        except UsageError as error:
            refusals.append(str(error))
    terminal = Terminal()
    for text in graph.plan.notices:
        terminal.line(text)
    terminal.line(f"Trials: {', '.join(trial.id for trial in graph.plan.trials)}")
    chains = Chains(graph)
    for node in graph.own_nodes():
        name = stage_name(graph.entry(node))
        if node.finished:
            terminal.line(f"reuse {name}: {node.spec.from_folder or node.bound.result}", "green")
        elif graph.is_pruned(node):
            terminal.line(f"skip  {name}: pruned", "blue")
        else:
            terminal.line(f"run   {name}: {_why(node)} ({node.spec.resources.describe()})", "yellow")
            terminal.line(f"        {shlex.join(node.spec.argv())}", "dim")
            if words := growth_words(graph, chains, node):
                terminal.line(f"        It {words}")
            for service in node.spec.services:
                terminal.line(f"        service {service.name} ({service.resources.describe()})")
                terminal.line(f"            {shlex.join(service.argv())}", "dim")
            for finding in findings_of(graph, node):
                if finding.kind == "note":
                    terminal.line(f"        {finding.text}")
                elif finding.kind == "warning":
                    terminal.line(f"        Warning: {finding.text}", "red")
    for text in notices_of_checks(graph):
        terminal.line(text)
    for text in finding_lines(graph, "warning"):
        terminal.line(f"Warning: {text}", "red")
    for text in refusals:
        terminal.line(f"A launch would be refused. {text}", "bold red")
    terminal.line(describe_work(graph), "bold")
    return 0


def _why(node: Node) -> str:
    if node.binding:
        return node.binding.why
    return "follows " + (", ".join(name for name, need in node.needs.items() if not need.finished) or "all trials")
