"""Runs the checks in another process, which is replaced after a failure: a CUDA error spoils its process for good."""

import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.table import Row, attempt
from benchmarks.trainer import REPOSITORY
from workers.stage.startup import collect_as_usual, collect_rarely


class Worker:
    def __init__(self, log: Path) -> None:
        self._log = log
        self._process: subprocess.Popen[bytes] | None = None

    def stream(self, seconds: float, task: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
        """What `task` yields over there. Raises TimeoutError after `seconds`, and ChildProcessError on a crash."""
        deadline = time.monotonic() + seconds
        self._process = self._process or self._start()
        try:
            self._pipe.send((task, arguments))
            while self._pipe.poll(max(0, deadline - time.monotonic())):
                if (item := self._pipe.recv()) is None:
                    return
                yield item
        except (EOFError, ConnectionError):
            raise ChildProcessError(f"its process ended with code {self.stop(grace=5)}") from None
        raise TimeoutError(f"not done after {seconds:.0f} s")

    def stop(self, grace: float = 0) -> int | None:
        """Ends the process and its children. Returns its exit code."""
        process, self._process = self._process, None
        if not process:
            return None
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        self._pipe, theirs = multiprocessing.Pipe()
        argv = [sys.executable, "-m", __name__, str(theirs.fileno())]
        with theirs, self._log.open("ab") as log:
            return subprocess.Popen(
                argv, cwd=REPOSITORY, stdout=log, stderr=log, pass_fds=[theirs.fileno()], start_new_session=True
            )


def describe(device: str) -> Iterator[tuple[str, int]]:
    """The device and the libraries in words, and the free bytes of a GPU."""
    import torch

    torch.ones(1, device=device).sum().item()  # A build that lacks kernels for the card fails only when one runs.
    import peft
    import transformers

    libraries = ", ".join(f"{library.__name__} {library.__version__}" for library in (torch, transformers, peft))
    if device == "cpu":
        yield f"CPU; {libraries}", 0
        return
    free, total = torch.cuda.mem_get_info()
    yield f"{torch.cuda.get_device_name()}, {free / 1e9:.1f} of {total / 1e9:.1f} GB free; {libraries}", free


def run_check(check: str, size: str, folder: Path, device: str, every_dtype: bool) -> Iterator[Row]:
    def rows() -> Iterator[Row]:
        from benchmarks.gpu_check.bench import Bench

        collect_as_usual()
        bench = Bench(folder, device, every_dtype)
        bench.build(size)
        yield from importlib.import_module(f"benchmarks.gpu_check.{check}").run(bench)

    return attempt("", rows())


def _serve(pipe: Connection) -> None:
    while True:
        task, arguments = pipe.recv()
        for item in task(*arguments):
            pipe.send(item)
        pipe.send(None)


if __name__ == "__main__":
    collect_rarely()
    _serve(Connection(int(sys.argv[1])))
