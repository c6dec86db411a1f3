"""The process in which an environment runs. It speaks lines of JSON, and ends when its standard input closes."""

import atexit
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from workers.envs.verifiers.settings import VerifiersOptions
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

_SCRIPT = Path(__file__).parent / "bridge" / "bridge_main.py"
_SECRET = re.compile(r"^(PRIME|MODAL|E2B)_|(^|_)(TOKEN|SECRET|PASSWORD|CREDENTIALS?|API_?KEY|KEY)($|_)")
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_CLOSING_SECONDS = 15


class Bridge:
    """Any thread may ask, and answers come in any order."""

    def __init__(self, options: VerifiersOptions) -> None:
        self._name, self._python = options.verifiers, _interpreter(options)
        self._process = subprocess.Popen(
            [self._python, _SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=_variables(options)
        )
        self._numbers, self._writing = itertools.count(), threading.Lock()
        self._waiting: dict[int, Future[JsonObject]] = {}
        self._ended: JsonObject | None = None
        threading.Thread(target=self._read, daemon=True).start()
        self._loaded = self.send("load", **options.model_dump(exclude={"python", "secrets"}))

    def describe(self, other: VerifiersOptions) -> JsonObject:
        """The description of another environment of the same interpreter, which takes seconds to import verifiers."""
        pending = self.send("describe", **other.model_dump(exclude={"python", "secrets", "tasks"}))
        return self._checked(pending, other.verifiers)

    def description(self) -> JsonObject:
        """The installed `version`, its `files`, and `notes` on what is not honoured."""
        return self._checked(self._loaded)

    def ask(self, action: str, **fields: Any) -> JsonObject:
        self.description()
        return self._checked(self.send(action, **fields))

    def send(self, action: str, **fields: Any) -> Future[JsonObject]:
        number, answer = next(self._numbers), Future[JsonObject]()
        line = json.dumps({"id": number, "action": action, **fields}).encode() + b"\n"
        self._waiting[number] = answer
        assert self._process.stdin
        # If it has ended, the reader says why.
        with self._writing, suppress(OSError, ValueError):
            self._process.stdin.write(line)
            self._process.stdin.flush()
        if self._ended:
            self._answer(number, self._ended)
        return answer

    def close(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(_CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _checked(self, pending: Future[JsonObject], name: str | None = None) -> JsonObject:
        if "fatal" in (answer := pending.result()):
            raise StageError(f"the environment {name or self._name}: {answer['fatal']}")
        return answer

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                # The interpreter may print something as it starts, before the script takes over the stream.
                with suppress(ValueError, TypeError, KeyError):
                    answer = json.loads(line)
                    self._answer(answer["id"], answer)
        self._ended = {"fatal": f"its process, {self._python}, ended with code {self._process.wait()}"}
        for number in list(self._waiting):
            self._answer(number, self._ended)

    def _answer(self, number: int, answer: JsonObject) -> None:
        if pending := self._waiting.pop(number, None):
            pending.set_result(answer)


_running: dict[str, Bridge] = {}
_starting = threading.Lock()


def bridge_to(options: VerifiersOptions) -> Bridge:
    """Training, validation and evaluations of one environment share a process, which starts on first use."""
    with _starting:
        if (key := repr(options)) not in _running:
            bridge = _running[key] = Bridge(options)
            atexit.register(bridge.close)
        return _running[key]


def close_bridge(options: VerifiersOptions) -> None:
    if bridge := _running.pop(repr(options), None):
        atexit.unregister(bridge.close)
        bridge.close()


def _interpreter(options: VerifiersOptions) -> str:
    # Links are not followed: a virtual environment's interpreter is one.
    if found := shutil.which(Path(options.python or sys.executable).expanduser()):
        return str(Path(found).absolute())
    raise StageError(
        f"there is no interpreter {options.python} for the environment {options.verifiers}. Make one with "
        "`python -m venv .venv-verifiers`, install the environment in it, and set python: .venv-verifiers/bin/python"
    )


def _variables(options: VerifiersOptions) -> dict[str, str]:
    if missing := [name for name in options.secrets if name not in os.environ]:
        raise StageError(f"the environment {options.verifiers} is to get {missing[0]}, which is not set. Export it")
    named = {*options.secrets, *_texts(options.args)}
    kept = {name: value for name, value in os.environ.items() if name in named or not _SECRET.search(name.upper())}
    direct = ",".join(filter(None, (kept.get("no_proxy") or kept.get("NO_PROXY"), "127.0.0.1", "localhost")))
    return kept | _NO_TELEMETRY | {"no_proxy": direct, "NO_PROXY": direct}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
