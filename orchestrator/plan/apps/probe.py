"""Starts a Hydra app as far as its config, to learn what that holds and whether it takes some overrides."""

import contextlib
import glob
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.plan.apps.words import CALLBACK, CALLBACKS_MODULE, override_word
from orchestrator.plan.config_files import Config
from orchestrator.plan.overrides import dotted
from orchestrator.plan.stage import StageSpec
from orchestrator.plan.symbols import as_written, dereference, filled
from orchestrator.redaction import redacted, secret_values

_TIMEOUT_SECONDS = 300
_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
_UNCHOSEN_GROUP = re.compile(r"You must specify '([^']+)'.*\nAvailable options:\n\t(.+)")


class CannotStart(UsageError):
    """The app ended, or went on, without having composed its config."""


@dataclass(frozen=True)
class App:
    config: Config
    """With its defaults, unresolved."""
    groups: dict[str, list[str]]
    choices: dict[str, Any]
    unchosen: list[str]
    """The groups that have no default. `config` has the first option of each."""
    sweeper: Config
    """Its `hydra.sweeper`."""
    inputs: tuple[str, ...]
    """Its config folders."""
    variables: dict[str, str]
    """The environment variables that the trials' configs read, each with a setting that does."""


def probe(stage: StageSpec, trials: Sequence[Config] = ()) -> tuple[App, list[str | None]]:
    """Also returns Hydra's error, if any, for each mapping of overrides. The app's function is not called."""
    needed: list[str] = []
    words = [[override_word(name, value) for name, value in filled(args).items()] for args in trials]
    while isinstance(answer := _ask(stage, needed, words), str):
        group = _UNCHOSEN_GROUP.search(answer)
        if not group or (word := override_word(group[1], group[2])) in needed:
            raise CannotStart(f"`{command_text(stage)}` {answer}")
        needed.append(word)
    unchosen = [word.partition("=")[0] for word in needed]
    inputs = tuple(filter(None, (_as_input(Path(folder), answer["script"]) for folder in answer["folders"])))
    settings = (setting for config in answer["trials"] for setting in dotted(config))
    variables = {name: key for key, value in settings for name in _VARIABLE.findall(str(value))}
    app = App(answer["config"], answer["groups"], answer["choices"], unchosen, answer["sweeper"], inputs, variables)
    return app, answer["errors"]


def command_text(stage: StageSpec) -> str:
    return " ".join(filled(stage.cmd))


def _ask(stage: StageSpec, needed: list[str], trials: Sequence[list[str]]) -> Config | str:
    """The answer, or what happened instead."""
    program, *words = filled(stage.typed_cmd or stage.cmd)
    env = stage.environment(lambda kind, name: dereference(name) if kind == "oc.env" else as_written(kind, name))
    path = f"{os.environ.get('PATH', os.defpath)}{os.pathsep}{Path(sys.executable).parent}"
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        Path(folder, "request.json").write_text(json.dumps({"needed": needed, "trials": trials}))
        callback = {
            "_target_": f"{CALLBACKS_MODULE}.Probe",
            "folder": folder,
            "config_name": "${hydra.job.config_name}",
        }
        words += [*needed, "hydra.mode=RUN", override_word(CALLBACK, callback)]
        try:
            process = subprocess.Popen(
                [sys.executable if program == "python" else program, *words],
                env=os.environ | {"PATH": path} | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            return f"cannot be run: {error.strerror}."
        try:
            code = process.wait(_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return f"did not reach @hydra.main in {_TIMEOUT_SECONDS} s."
        finally:
            with contextlib.suppress(OSError):  # With whatever its imports have started.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if (answer := Path(folder, "answer.json")).exists():
            return dict(json.loads(answer.read_bytes()))
        log.seek(0)
        output = redacted(log.read(), secret_values(frozenset(stage.variables())))
    if code == 0:
        return "ended without calling a @hydra.main function with its arguments."
    return f"failed before its function was called:\n{_cause(output)}"


def _cause(output: str) -> str:
    lines = [line for line in output.splitlines() if line.strip() and "HYDRA_FULL_ERROR" not in line]
    if group := _UNCHOSEN_GROUP.search(output):
        return group[0]
    return "\n".join(f"    {line[:300]}" for line in lines[-8:])


def _as_input(folder: Path, script: str | None) -> str | None:
    folder, cwd = folder.resolve(), Path.cwd()
    if not folder.is_dir() or {"site-packages", "dist-packages"}.intersection(folder.parts):
        return None
    name = folder.relative_to(cwd) if folder.is_relative_to(cwd) else folder
    # With config_path=".", the folder also holds code, data and runs. Its groups' files are tracked as they are read.
    holds_more = cwd.is_relative_to(folder) or (script and Path(script).resolve().is_relative_to(folder))
    return str(Path(glob.escape(str(name)), "*.yaml") if holds_more else name)
