"""Hydra's flags: those that show something in place of a launch, and those that have no meaning here."""

import argparse
import importlib
import shutil
import textwrap
from collections.abc import Callable

from orchestrator.errors import UsageError, printable
from orchestrator.plan import search_path
from orchestrator.program import PROGRAM, SCRIPT

INFO_TOPICS = ("all", "searchpath", "defaults", "defaults-tree", "config")
_FIXED_FOLDERS = "Configs are read from ./sweeps and ./conf. Run in the folder that has them, or link them there."
_INSTEAD = {
    ("--config-name", "-cn"): "Choose the file sweeps/NAME.yaml with +sweep=NAME.",
    ("--config-dir", "-cd", "--config-path", "-cp"): _FIXED_FOLDERS,
    ("--run", "-r"): "Take it out. A sweep runs one trial if every axis has one value, as in lr=0.1.",
    ("--hydra-help",): f"{PROGRAM} --help lists the flags, the sweeps and the config groups.",
    ("--experimental-rerun",): f"To run from a launch's saved config: {PROGRAM} rerun NAME",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-c", "--cfg", choices=["job"], help="print the first trial's config, and run nothing")
    add("--resolve", action="store_true", help="with --cfg, fill in the interpolations")
    add("-p", "--package", metavar="KEY", help="with --cfg, print only this section or setting")
    add("-i", "--info", nargs="?", const="all", choices=INFO_TOPICS, help="show where the config comes from")
    add("-sc", "--shell-completion", action="store_true", help=f'for bash: eval "$({SCRIPT} -sc install=bash)"')
    add("--version", action="store_true", help="print the version")


def reviewed(words: list[str]) -> list[str]:
    """Refuses what only Hydra has. After `--info`, an override is not taken for its topic."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, attached = word.partition("=")
        value = attached if equals else following
        for flags, instead in _INSTEAD.items():
            if flag in flags:
                raise UsageError(f"{flag} is a flag of Hydra's that does not apply here. {instead}")
        if flag in ("--cfg", "-c") and value in ("hydra", "all"):
            raise UsageError(
                f"{flag} {value}: Hydra only composes here, so its own settings are unused. Use {flag} job."
            )
        if flag in ("--info", "-i") and value == "plugins":
            raise UsageError(f"{flag} plugins: Hydra's launchers and sweepers are not used. Stages run on Ray.")
    return [
        "--info=all" if word in ("--info", "-i") and ("=" in following or following.startswith("~")) else word
        for word, following in zip(words, [*words[1:], ""], strict=False)
    ]


def in_place_of_launch(arguments: argparse.Namespace) -> Callable[[argparse.Namespace], int] | None:
    """The function that these flags ask for, if any."""
    asked = [name for name in ("cfg", "info", "shell_completion", "version") if getattr(arguments, name)]
    if len(flags := [f"--{name.replace('_', '-')}" for name in asked] + ["--detach"] * arguments.detach) > 1:
        raise UsageError(f"{' and '.join(flags)} do not go together. Give one of them.")
    if arguments.package is not None and not arguments.cfg:
        raise UsageError("--package chooses what --cfg job prints. Add that.")
    if arguments.resolve and not arguments.cfg and arguments.info not in ("all", "config"):
        raise UsageError("--resolve changes what --cfg job prints. Add that.")
    if not asked:
        return None
    if arguments.version:
        return _version
    module = importlib.import_module(f"orchestrator.cli.{'completion' if arguments.shell_completion else 'config'}")
    function: Callable[[argparse.Namespace], int] = getattr(module, asked[0])
    return function


def _version(_: argparse.Namespace) -> int:
    from importlib.metadata import PackageNotFoundError, version

    try:
        ours = version("sweep-orchestrator")
    except PackageNotFoundError:
        ours = "of unknown version, since it is not installed"
    print(f"sweep-orchestrator {ours} (Hydra {version('hydra-core')}, Ray {version('ray')})")
    return 0


def choices_help() -> str:
    """The end of `--help`: what there is to choose from in this folder."""
    own, shipped = map(search_path.options_in, search_path.places("sweep"))
    own = [] if len(set(search_path.places("sweep"))) == 1 else own
    sweeps = {"./sweeps": own, "shipped": [name for name in shipped if name not in own]}
    sections = {"sweeps (+sweep=NAME)": sweeps, "config groups (GROUP=OPTION)": search_path.choices()}
    width = max(shutil.get_terminal_size().columns - 2, 40)
    lines = []
    for title, rows in sections.items():
        lines += ["", f"{title}:"]
        for name, options in rows.items():
            lines += textwrap.wrap(
                printable(", ".join(options)),
                width,
                initial_indent=f"  {printable(name):9} ",
                subsequent_indent=" " * 12,
                break_long_words=False,
                break_on_hyphens=False,
            )
    return "\n".join([*lines, "", f"A sweep's settings: {PROGRAM} +sweep=NAME --cfg job", ""])
