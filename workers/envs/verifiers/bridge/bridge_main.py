"""Serves one verifiers environment to a stage, over standard input and output.

The files of this folder run in the environment's own interpreter, so they import nothing of `workers`.
"""

# mypy: disable-error-code="import-not-found"

import asyncio
import importlib.metadata
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from typing import Any

Json = dict[str, Any]
_CLOSING_SECONDS = 10


class Server:
    def __init__(self) -> None:
        # The environment may print, and its child processes may read.
        self._requests, self._answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._episodes: Any = None

    async def run(self) -> None:
        loop, requests = asyncio.get_running_loop(), asyncio.Queue[Json | None]()
        threading.Thread(target=self._read, args=(loop, requests), daemon=True).start()
        answering = set()
        while request := await requests.get():
            answering.add(task := asyncio.create_task(self._answer(**request)))
            task.add_done_callback(answering.discard)
        if self._episodes:
            await self._episodes.shut_down()

    def _read(self, loop: asyncio.AbstractEventLoop, requests: asyncio.Queue[Json | None]) -> None:
        try:
            for line in self._requests:
                loop.call_soon_threadsafe(requests.put_nowait, json.loads(line))
        finally:
            loop.call_soon_threadsafe(requests.put_nowait, None)
            time.sleep(_CLOSING_SECONDS)  # The stage is gone, and the environment's code may be blocking the loop.
            os._exit(1)

    async def _answer(self, id: int, action: str, **fields: Any) -> None:
        try:
            if action in ("load", "describe"):
                answer = self._load(**fields) if action == "load" else _environment(**fields)[2]
            else:
                answer = await getattr(self._episodes, action)(**fields)
        except Exception as error:
            answer = {"fatal": _explain(error)}
        self._answers.write(json.dumps({"id": id, **answer}).encode() + b"\n")
        self._answers.flush()

    def _load(self, tasks: int | None, **options: Any) -> Json:
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        # Where a judge goes that the environment's code makes with no URL. By default that is a hosted API.
        os.environ["PRIME_INFERENCE_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}/unnamed"
        _log_warnings_once()
        env, seat, description = _environment(**options)
        from bridge_episodes import Episodes

        self._episodes = Episodes(env, seat, tasks, listener, description["notes"])
        return dict(description)


def _environment(**options: Any) -> Any:
    try:
        version = importlib.metadata.version("verifiers")
    except importlib.metadata.PackageNotFoundError:
        version = None
    if not (version or "").startswith("0.4."):
        raise RuntimeError(
            f"{sys.executable} has {f'verifiers {version}' if version else 'no verifiers'}, and 0.4 is needed. Install "
            "'verifiers>=0.4,<0.5' and the environment in a virtual environment of their own, and name its interpreter "
            "as `python`"
        )
    from bridge_config import load

    return load(**options)


def _explain(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    folder, file = os.path.split(frame.filename)
    if folder == os.path.split(__file__)[0]:
        return str(error)
    return f"{type(error).__name__}: {error} ({file}, line {frame.lineno})"


def _log_warnings_once() -> None:
    said = {"model call failed: id=%s %s: %s"}  # It is how an episode is cut off.

    def is_new(record: logging.LogRecord) -> bool:
        known = len(said)
        said.add(str(record.msg))
        return len(said) > known

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("verifiers: %(message)s"))
    handler.addFilter(is_new)
    logging.getLogger("verifiers").addHandler(handler)
    logging.getLogger("verifiers").propagate = False


if __name__ == "__main__":
    # A stage that is told to stop may still finish its step.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    asyncio.run(Server().run())
