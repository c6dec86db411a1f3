"""Asks `math_server.py` whether two formulas are equal, from any thread."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, cast

from workers.stage.errors import StageError

Comparison = Literal["equal", "different", "unreadable", "bad_gold", "timeout"]


class _Client:
    _server: "subprocess.Popen[str] | None"

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def compare(self, gold: str, given: str | None, seconds: float) -> Comparison:
        with self._lock:
            server = self._server = self._server or _start()
            assert server.stdin
            assert server.stdout
            try:
                print(json.dumps([gold, given, seconds]), file=server.stdin, flush=True)
                if not (verdict := server.stdout.readline().strip()):
                    raise ChildProcessError("the process that runs math-verify has died")
            except BaseException:
                self._stop()  # Its answer may still come, and would be taken for the next one.
                raise
            return cast(Comparison, verdict)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._server = None

    def _stop(self) -> None:
        server, self._server = self._server, None
        if server:
            with suppress(OSError), server:
                os.killpg(server.pid, signal.SIGKILL)


def _start() -> "subprocess.Popen[str]":
    if find_spec("math_verify") is None:
        raise StageError("mathematical answers need math-verify: pip install 'math-verify[antlr4_9_3]'")
    command = [sys.executable, "-P", str(Path(__file__).with_name("math_server.py"))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0)


compare_formulas = _Client().compare
