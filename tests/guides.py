"""Reads the files and the commands that a page of the docs shows."""

import re
import shlex
from typing import NamedTuple

from orchestrator.cli.main import VERBS
from tests.orchestrator.harness import REPOSITORY

GUIDES = {page.name: page for page in (REPOSITORY / "README.md", *sorted((REPOSITORY / "docs/guides").glob("*.md")))}
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_OURS = r"(?:python -m|orchestrator|make) "
# Prose leaves the program out, as in `rerun NAME`.
_SHORT = rf"\+sweep=|(?:{'|'.join(VERBS)}) "


class Command(NamedTuple):
    line: str
    shown: list[str]
    """The lines of output under it."""

    @property
    def words(self):
        return words_of(self.line)


def words_of(line):
    """Without the variables in front, and with one spelling of the orchestrator."""
    program, *rest = shlex.split(re.sub(r"^(\w+=\S+ )+", "", line), comments=True)
    program = program.split("/")[-1]
    return ["python", "-m", program, *rest] if program == "orchestrator" else [program, *rest]


def files(guide):
    """A whole file is a code block that follows a line with only its name."""
    return dict(re.findall(r"^`(\S+)`:\n\n```\w*\n(.*?)```", GUIDES[guide].read_text(), re.MULTILINE | re.DOTALL))


def write_files(project, guide):
    assert files(guide)
    for name, text in files(guide).items():
        project.write(name, text)


def transcript(guide):
    """The commands that follow a `$`, in order."""
    found = re.findall(r"^\$ (.*)\n((?:(?!\$|```).*\n)*)", _text(guide), re.MULTILINE)
    return [
        Command(line, [row for row in output.splitlines() if row.strip() not in ("", "...")]) for line, output in found
    ]


def mentions(guide):
    """The project's commands that are in a script, or in the prose."""
    text = _text(guide)
    lines = re.findall(rf"^ *({_OURS}.*)", text, re.MULTILINE)
    for span in re.findall(r"`([^`]+)`", _BLOCK.sub("", text).replace("\n", " ")):
        if re.match(_OURS, span):
            lines.append(span)
        elif re.match(_SHORT, span):
            lines.append(f"orchestrator {span}")
    return [Command(line, []) for line in lines]


def assert_shown(lines, output):
    assert [line for line in lines if _comparable(line) not in _comparable(output)] == [], output


def _text(guide):
    return GUIDES[guide].read_text().replace("\\\n", " ")


def _comparable(text):
    """Without what differs from run to run: times, keys, and the padding of tables."""
    return " ".join(re.sub(r"\d\d:\d\d:\d\d|[\d.]+s\b|[0-9a-f]{16}|segments/\d+", "_", text).split())
