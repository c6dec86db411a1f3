"""The verb `init`."""

import argparse
import re
import shlex
from pathlib import Path

from orchestrator.cli.terminal import Terminal
from orchestrator.errors import UsageError, near_match
from orchestrator.plan.config_files import SHIPPED, SUFFIXES
from orchestrator.program import PROGRAM
from orchestrator.run.cluster.gpus import visible_gpus
from orchestrator.scaffold.data import sweep_for_data
from orchestrator.scaffold.script import sweep_for_script


def init(arguments: argparse.Namespace) -> int:
    name: str = arguments.name
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name) or name.endswith(SUFFIXES):
        raise UsageError(f"{name!r} cannot name a sweep. Use letters, digits, _ and -: {PROGRAM} init NAME FILE")
    if arguments.file is None and Path(name).is_file():
        raise UsageError(f"The sweep's name comes first: {PROGRAM} init NAME {shlex.quote(name)}")
    target = Path("sweeps", f"{name}.yaml")
    for existing in filter(Path.exists, (Path("sweeps", f"{name}{suffix}") for suffix in SUFFIXES)):
        raise UsageError(f"{existing} exists already. Choose another name, or delete it.")
    if arguments.root != "outputs":
        raise UsageError("init writes no results, so it takes no root. Set `root:` in the sweep file.")
    text, notes = _sweep_for(name, arguments.file)
    target.parent.mkdir(exist_ok=True)
    with target.open("x", encoding="utf-8") as file:
        file.write(text)
    terminal = Terminal()
    for note in notes:
        terminal.line(note)
    if (SHIPPED / target).is_file():
        terminal.line(f"In this folder, it takes the place of the shipped sweep {name}.")
    terminal.line(f"Wrote {target}. Check it, then run: {PROGRAM} +sweep={name}", "bold")
    return 0


def _sweep_for(name: str, file: str | None) -> tuple[str, list[str]]:
    if file is None:
        example = (SHIPPED / "sweeps" / "plain_commands.yaml").read_text(encoding="utf-8")
        return example, ["No file was named, so this is an example. Put your own commands in its stages."]
    path = Path(file).expanduser()
    if not path.exists():
        raise UsageError(f"There is no file {file!r}.{near_match(file, path.parent.glob('*'), list_all=False)}")
    if path.suffix == ".py":
        return sweep_for_script(name, path)
    return sweep_for_data(path, has_gpu=bool(visible_gpus(None)))
