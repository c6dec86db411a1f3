"""Asks each stage's `check` command about its arguments, for all trials at once."""

import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable

from orchestrator.errors import UsageError
from orchestrator.plan.assignment import ABSENT, lookup
from orchestrator.plan.composer import Config
from orchestrator.plan.resolution import origin
from orchestrator.plan.stage import StageSpec

_PATIENCE_SECONDS = 300
_MOST_COMPLAINTS = 8


def run_checks(stages: Iterable[tuple[str, Config, StageSpec]]) -> None:
    """Each stage comes with words that name its trial, and that trial's config."""
    by_check: dict[tuple[str, ...], dict[tuple[str, ...], tuple[str, Config, str]]] = defaultdict(dict)
    for where, config, stage in stages:
        if stage.check:
            by_check[stage.check].setdefault(tuple(stage.argv()), (where, config, stage.name))
    lines: dict[str, str] = {}
    for check, questions in by_check.items():
        for (where, config, name), complaints in zip(questions.values(), _ask(check, list(questions)), strict=True):
            for argument, message in complaints:
                lines.setdefault(f"{_place(config, name, argument)}: {message}", where)
    if lines:
        raise UsageError("\n".join(line + where for line, where in list(lines.items())[:_MOST_COMPLAINTS]))


def _ask(check: tuple[str, ...], argvs: list[tuple[str, ...]]) -> list[list[tuple[str | None, str]]]:
    command = [sys.executable if check[0] == "python" else check[0], *check[1:]]
    failed = f"The check command `{' '.join(check)}` failed"
    try:
        process = subprocess.run(
            command, input=json.dumps(argvs), capture_output=True, text=True, timeout=_PATIENCE_SECONDS, check=True
        )
        answers = [[(c.get("argument"), str(c["message"])) for c in answer] for answer in json.loads(process.stdout)]
    except subprocess.CalledProcessError as error:
        raise UsageError(f"{failed}: {(error.stderr.strip().splitlines() or [error])[-1]}") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"{failed}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        answers = []
    if len(answers) != len(argvs):
        raise UsageError(f"{failed}: it must print one JSON list of complaints for each argv that it reads.")
    return answers


def _place(config: Config, stage: str, argument: str | None) -> str:
    """The setting that the user would change."""
    for field in ("args", "settings") if argument else ():
        mapping = origin(config, f"stages.{stage}.{field}")
        if lookup(config, f"{mapping}.{str(argument).partition('.')[0]}") is not ABSENT:
            return origin(config, f"{mapping}.{argument}")
    return f"stages.{stage}" + (f": {argument}" if argument else "")
