"""Calls a function of `cli/operations.py` in a process of its own.

Planning and driving need a working folder, signal handlers and Hydra's global state. There they can have them all.
"""

import codecs
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from typing import Any, Literal

from orchestrator.errors import UsageError, printable
from orchestrator.redaction import redacted, secret_values

Operation = Literal["plan", "run", "rerun", "cancel", "locate"]
_PACKAGE_PARENT = Path(__file__).resolve().parents[1]
_WATCH_SECONDS = 0.2
_KEPT_CHARACTERS = 2000


def call(operation: Operation, *arguments: object, cwd: Path, quiet: bool = False) -> Any:
    """Returns or raises what the operation does. What it prints goes to `sys.stdout`."""
    if not cwd.is_dir():
        raise UsageError(f"cwd: there is no folder {cwd}.")
    request = pickle.dumps((operation, arguments, cwd))
    # Unlike a pipe, a file cannot be left half read by an interrupt.
    with tempfile.TemporaryFile() as answer:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", __name__, str(os.getpid()), str(answer.fileno())],
            cwd=_PACKAGE_PARENT,  # So that it imports this very package, and nothing of the user's.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            pass_fds=[answer.fileno()],
            start_new_session=True,  # A terminal's Ctrl-C would reach it twice, which means "kill at once".
        )
        last_words = _follow(process, request, quiet=quiet)
        answer.seek(0)
        try:
            value, error = pickle.load(answer)
        except (EOFError, pickle.UnpicklingError):
            words = f"The process for `{operation}` ended with code {process.returncode}, and no answer.\n{last_words}"
            raise RuntimeError(words.strip()) from None
    if error is not None:
        raise error
    return value


def _follow(process: subprocess.Popen[bytes], request: bytes, *, quiet: bool) -> str:
    """Returns the end of its output. An interrupt is passed on to it, and raised once it has ended."""
    assert process.stdin
    assert process.stdout
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    interrupt: BaseException | None = None
    last_words = ""
    with process.stdout:
        while process.returncode is None:
            try:
                if not process.stdin.closed:
                    with contextlib.suppress(BrokenPipeError), process.stdin:
                        while request:
                            request = request[process.stdin.write(request) :]
                while chunk := process.stdout.read(1 << 16):
                    text = decoder.decode(chunk)
                    last_words = (last_words + text)[-_KEPT_CHARACTERS:]
                    if not quiet:
                        _show(text)
                process.wait()
            except BaseException as error:  # The caller's own signal handlers may raise anything here.
                process.send_signal(signal.SIGTERM if interrupt is None else signal.SIGINT)
                interrupt = error if interrupt is None else interrupt
    if interrupt is not None:
        raise interrupt
    return last_words


def _show(text: str) -> None:
    """An output that is closed, or lacks a letter, stops no sweep."""
    with contextlib.suppress(OSError, ValueError):
        try:
            print(text, end="", flush=True)
        except UnicodeEncodeError:
            print(text.encode("ascii", "backslashreplace").decode(), end="", flush=True)


def _serve(parent: int, descriptor: int) -> None:
    from orchestrator.cli.main import set_up_interpreter, take_over_process

    set_up_interpreter()
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    answer: tuple[object, BaseException | None]
    try:
        take_over_process(encoding="utf-8")
        operation, arguments, cwd = pickle.load(sys.stdin.buffer)
        os.chdir(cwd)
        if os.path.realpath(os.environ.get("PWD", "/")) != str(cwd):  # As a shell would, for `${oc.env:PWD}`.
            os.environ["PWD"] = str(cwd)
        from orchestrator.cli import operations
        from orchestrator.cli.terminal import Terminal

        Terminal.is_relayed = True
        answer = getattr(operations, operation)(*arguments), None
    except UsageError as error:
        answer = None, UsageError(printable(redacted(str(error)), lines=True))
    except OSError as error:
        answer = None, OSError(error.errno, error.strerror, error.filename) if error.errno else OSError(str(error))
    except KeyboardInterrupt:
        answer = None, RuntimeError("Its process was stopped by a signal before anything ran.")
    except Exception:  # As text, since the exception's own class may belong to a library that the caller must not load.
        answer = None, RuntimeError(redacted(traceback.format_exc(), secret_values()))
    with os.fdopen(descriptor, "wb") as file:
        pickle.dump(answer, file)


def _end_with(parent: int) -> None:
    """A pipe would not tell: the caller's forks, such as a data loader's workers, would hold it open."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    from orchestrator.cli.terminal import Terminal

    Terminal.is_relayed = False  # So that a Slurm job goes on, as it does without its terminal.
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
