"""Writes docs/reference/cli.md from the command line's own parsers. `make generate` runs it."""

import argparse
from pathlib import Path

from orchestrator.cli.main import VERBS, build_parser

PAGE = Path(__file__).parent / "reference" / "cli.md"
_INTRODUCTION = """<!-- Written by `make generate`, from the parsers in orchestrator/cli/main.py. Edit those. -->
# The command line

Every command takes `--help`, and `--root FOLDER` or `root=FOLDER` for where the results are (default: `outputs`).
[Running, stopping and recovering](running.md) has the exit codes, and [Looking at a config](inspecting.md) has more on
`--cfg`, `--info` and completion. The script `orchestrator` is the same program as `python -m orchestrator`.
"""


def page() -> str:
    return "\n".join([_INTRODUCTION, *(_section(verb) for verb in ("run", *VERBS))])


def _section(verb: str) -> str:
    parser = build_parser(verb)
    # argparse has no public way to list a parser's arguments, and its own help varies with the Python version.
    actions = [action for action in parser._actions if action.dest not in ("help", "root")]
    positionals = [_spelling(action) for action in actions if not action.option_strings]
    usage = " ".join([parser.prog, *positionals, "[options]"])
    description = str(parser.description).partition(":")[0]
    lines = [f"## {'Launch' if verb == 'run' else verb}", "", f"{description[0].upper()}{description[1:]}.", ""]
    lines += [f"    {usage}", "", "| argument | meaning |", "| --- | --- |"]
    for action in sorted(actions, key=lambda action: bool(action.option_strings)):
        repeatable = "; may be repeated" if action.option_strings and action.default == [] else ""
        lines.append(f"| `{_spelling(action)}` | {action.help}{repeatable} |")
    return "\n".join([*lines, ""])


def _spelling(action: argparse.Action) -> str:
    value = f"{{{','.join(action.choices)}}}" if action.choices else str(action.metavar or "")
    value = {"?": f"[{value}]", "*": f"[{value}...]", "+": f"{value}..."}.get(str(action.nargs), value)
    return f"{', '.join(action.option_strings)} {value}".strip()


if __name__ == "__main__":
    PAGE.write_text(page())
