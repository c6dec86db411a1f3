"""`--cfg` and `--info`: a sweep's config, and where it comes from."""

import argparse
from pathlib import Path

from orchestrator.cli.launch import launch_of
from orchestrator.cli.terminal import Terminal
from orchestrator.plan import search_path
from orchestrator.plan.inspection import Inspection


def cfg(arguments: argparse.Namespace) -> int:
    _print(_inspect(arguments).as_yaml(arguments.package, resolve=arguments.resolve).splitlines())
    return 0


def info(arguments: argparse.Namespace) -> int:
    topic = arguments.info
    # The search path is the same for every sweep, and it is what explains one that is not found.
    needs_sweep = topic != "searchpath" and (topic != "all" or arguments.overrides)
    if topic in ("all", "searchpath"):
        _print(["Search path, of which the first match is used:", *_search_path(), ""])
    if not needs_sweep:
        return 0
    inspection = _inspect(arguments)
    if topic in ("all", "defaults"):
        rows = [("config", "package", "named by", "file"), *map(tuple, inspection.defaults())]
        _print(["Defaults list, of which later entries win:", *_columns(rows), ""])
    if topic == "defaults-tree":
        _print(["Defaults tree:", *_tree(inspection)])
    if topic in ("all", "config"):
        _print(inspection.as_yaml(None, resolve=arguments.resolve).splitlines())
    return 0


def _inspect(arguments: argparse.Namespace) -> Inspection:
    with launch_of(arguments) as launch:
        planner = launch.steering.planner
        return Inspection(planner, None if planner.cluster.address else launch.cluster.has_gpus())


def _search_path() -> list[str]:
    rows = [
        (kind, whose, str(folder) + ("" if folder.is_dir() else " (not there)"))
        for kind, name in (("sweeps", "sweep"), ("groups", ""))
        for whose, folder in zip(("yours", "shipped"), search_path.places(name), strict=True)
        if whose == "shipped" or Path.cwd() != search_path.SHIPPED
    ]
    return _columns(list(rows))


def _tree(inspection: Inspection) -> list[str]:
    defaults = inspection.defaults()

    def below(parent: str, depth: int) -> list[tuple[str, ...]]:
        children = (default for default in defaults if default.parent == parent)
        return [row for d in children for row in [("  " * depth + d.name, d.file), *below(d.name, depth + 1)]]

    return _columns(below("", 0))


def _columns(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _print(lines: list[str]) -> None:
    terminal = Terminal()
    for line in lines:
        terminal.line(line)
