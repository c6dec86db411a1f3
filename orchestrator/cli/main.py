"""Parses the command line. Each verb's module is imported only when it is used, so that `status` answers at once."""

import argparse
import errno
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable

from orchestrator.errors import UsageError, near_match, printable
from orchestrator.program import PROGRAM
from orchestrator.redaction import redacted

# Each verb's module, which has a function of the verb's name, and what the verb does.
VERBS = {
    "init": ("init", "write a sweep for a data file or a script"),
    "plan": ("plan", "show what would run or be reused, why, and how long it would take"),
    "rerun": ("launch", "run what failed or never ran, from the last launch's config"),
    "add": ("adding", "give a sweep more trials: at once if it is running, as a new launch if not"),
    "accept": ("launch", "keep a stage's results as they are now, although they or their inputs have changed"),
    "status": ("status", "show a sweep, or list the sweeps"),
    "logs": ("control", "print stages' output"),
    "cancel": ("control", "stop a running sweep, or some of its trials"),
    "results": ("results", "rank the trials of one or more sweeps"),
    "diff": ("diff", "show where two trials' settings, figures and answers differ"),
    "report": ("report", "write an HTML report on sweeps, or on other runs' files"),
    "pin": ("housekeeping", "mark trials as references, and keep their results"),
    "archive": ("housekeeping", "move sweeps and their results into a bundle"),
    "gc": ("housekeeping", "show, or delete, the results that no sweep refers to"),
}
_RUN = ("launch", f"run whatever of a sweep is not up to date: {PROGRAM} +sweep=quickstart")
_EPILOG = "other commands:\n" + "".join(f"  {verb:9}{words}\n" for verb, (_, words) in VERBS.items())


class _SweepParser(argparse.ArgumentParser):
    def format_help(self) -> str:
        from orchestrator.cli.hydra_flags import choices_help

        return super().format_help() + choices_help()


def build_parser(verb: str) -> argparse.ArgumentParser:
    """`run` is the command with no verb."""
    parser = (_SweepParser if verb in ("run", "plan") else argparse.ArgumentParser)(
        prog=PROGRAM if verb == "run" else f"{PROGRAM} {verb}",
        description=VERBS.get(verb, _RUN)[1],
        epilog=_EPILOG if verb == "run" else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    if verb in ("run", "plan"):
        add("overrides", nargs="*", metavar="OVERRIDE", help="+sweep=NAME, then KEY=VALUE, or KEY=A,B for an axis")
        add("-m", "--multirun", action="store_true", help="accepted as in Hydra, and not needed")
    if verb == "run":
        from orchestrator.cli.hydra_flags import add_flags

        add_flags(parser)
    if verb == "plan":
        add("--full", action="store_true", help="list every stage, with its command")
    if verb in ("init", "rerun", "add", "accept", "status", "logs", "cancel", "diff"):
        add("name", nargs="?" if verb == "status" else None, metavar="NAME", help="the sweep")
    if verb == "init":
        add("file", nargs="?", metavar="FILE", help="a data file, or a Hydra or argparse script (default: an example)")
    if verb == "diff":
        add("first", metavar="TRIAL", help="a trial's id, a glob that matches one, or its rank")
        add("second", metavar="TRIAL", help="the trial to compare it with")
    if verb == "rerun":
        add("overrides", nargs="*", metavar="OVERRIDE", help="KEY=VALUE, for the stages that this rerun runs")
        add("--force", action="append", default=[], metavar="STAGE", help="run it anew, and all that follows it")
    if verb == "add":
        add("overrides", nargs="+", metavar="OVERRIDE", help="AXIS=A,B for more values, or sweep.search.trials=TOTAL")
    if verb == "accept":
        add("stage", metavar="STAGE", help="the stage")
    if verb in ("run", "rerun", "add"):
        add("--detach", action="store_true", help="return once the sweep has started, or its Slurm job is submitted")
    if verb == "status":
        add("--json", action="store_true", help="print the manifest")
        add("--watch", action="store_true", help="keep showing it until the sweep ends")
        add("--commands", action="store_true", help="also print the command that each stage really ran")
    if verb == "logs":
        add("stage", nargs="?", metavar="STAGE", help="default: all stages")
        add("-f", "--follow", action="store_true", help="keep printing until the sweep ends")
    if verb == "results":
        add("names", nargs="*", metavar="NAME", help="the sweeps (default: all)")
        add("--format", choices=("table", "csv", "json"), default="table", help="default: table")
        add(
            "--metric",
            action="append",
            default=[],
            metavar="STAGE.KEY",
            help="add this figure's column; with --goal, the first ranks",
        )
        add(
            "--goal", choices=("max", "min"), help="rank by the first --metric, with more (max) or less (min) as better"
        )
    if verb == "report":
        add("sources", nargs="+", metavar="NAME_OR_FILE", help="a sweep, or a JSON file of another run")
        add("--output", metavar="FILE", help="where to write the report")
        add("--follow", action="store_true", help="serve a page on loopback that follows the sweep as it runs")
        add("--port", type=int, metavar="PORT", help="that page's port (default: a free one)")
    if verb == "pin":
        add("name", nargs="?", metavar="NAME", help="a sweep, or SWEEP/TRIAL (default: list the pins)")
        add("--remove", action="store_true", help="take the pins away")
    if verb == "archive":
        add("names", nargs="+", metavar="NAME", help="the sweeps")
        add("--to", metavar="FOLDER", help="the new bundle (default: a folder in the root's archive/)")
    if verb == "gc":
        add("--yes", action="store_true", help="delete them")
        add("--dropped", action="store_true", help="also what earlier launches made, and no later one has replaced")
        add("--disposable", action="store_true", help="also results' disposable files, such as last checkpoints")
    if verb in ("rerun", "accept", "logs", "cancel", "pin"):
        add("--trial", action="append", default=[], metavar="GLOB", help="only the trials whose ids match")
    add("--root", metavar="FOLDER", help="where the results are (default: outputs)")
    return parser


def program() -> int:
    """What `python -m orchestrator` and the console script run."""
    if "_ARGCOMPLETE" in os.environ:
        importlib.import_module("orchestrator.cli.completion").complete()
    set_up_interpreter()
    return main(sys.argv[1:])


def set_up_interpreter() -> None:
    # A large sweep is millions of objects that stay, and Python would search them for garbage again and again.
    gc.set_threshold(100_000)
    sys.path.append("")  # For a `hydra_plugins/` in the working folder.


def take_over_process(encoding: str | None = None) -> None:
    # A locale that lacks a letter is no reason to stop.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def main(argv: list[str]) -> int:
    verb = argv[0] if argv and argv[0] in VERBS else "run"

    def command() -> int:
        arguments = _parse(verb, argv)
        return _function(verb, arguments)(arguments)

    return exit_code_of(command)


def exit_code_of(command: Callable[[], int]) -> int:
    try:
        take_over_process()
        exit_code = command()
        sys.stdout.flush()
    except UsageError as error:
        print(printable(f"error: {redacted(str(error))}", lines=True), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = "The disk is full. Free some space and run the same command: no finished result is lost."
        print(f"error: {error}" + (f"\n{advice}" if full else ""), file=sys.stderr)
        return 1
    return exit_code


def _function(verb: str, arguments: argparse.Namespace) -> Callable[[argparse.Namespace], int]:
    function = None
    if verb == "run":
        from orchestrator.cli.hydra_flags import in_place_of_launch

        function = in_place_of_launch(arguments)
    return function or getattr(importlib.import_module(f"orchestrator.cli.{VERBS.get(verb, _RUN)[0]}"), verb)


def _parse(verb: str, argv: list[str]) -> argparse.Namespace:
    if any("sweep.notify" in word for word in argv):
        from orchestrator.plan.hidden_urls import hidden_in_override

        argv = list(map(hidden_in_override, argv))
    words = argv if verb == "run" else argv[1:]
    if verb == "run" and words and words[0].isidentifier():
        hint = near_match(words[0], VERBS, list_all=False) or f" To run a sweep: {PROGRAM} +sweep={words[0]}"
        raise UsageError(f"There is no command {words[0]!r}.{hint}")
    if verb == "run":
        from orchestrator.cli.hydra_flags import reviewed

        words = reviewed(words)
    # `root=` works on every verb, as it does on a launch.
    roots = [word for word in words if word.startswith("root=") and verb not in ("run", "plan")]
    arguments = build_parser(verb).parse_intermixed_args([f"--{w}" if w in roots else w for w in words])
    arguments.command_line = argv
    if verb not in ("run", "plan"):
        arguments.root = arguments.root or "outputs"
    return arguments
