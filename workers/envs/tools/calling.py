"""Runs the user's code beside an episode's thread, which can then give up on it.

Every thread here is a daemon, unlike an executor's, so that a call which hangs cannot keep a stopped stage alive.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from workers.envs.event_loop import event_loop


class TimedOut(Exception):
    """We gave up on a call. It is no `TimeoutError`, which the user's code may raise itself."""


class HomeThread:
    """Where an instance lives, since some objects, such as SQLite's connections, work only in their own thread."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._last: Future[Any] | None = None
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        """While an earlier job hangs, this one runs beside it."""
        if self._last and not self._last.done():
            return in_new_thread(job)
        future: Future[Any] = Future()
        self._last = future
        self._jobs.put((job, future))
        return future

    def wait_until_idle(self, seconds: float) -> None:
        wait([self._last] if self._last else [], seconds)

    def close(self) -> None:
        self._last = Future()  # Never done, so that a late job does not wait for a thread that has ended.
        self._jobs.put(None)

    def _work(self) -> None:
        while order := self._jobs.get():
            _settle(*order)


def in_new_thread(job: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    threading.Thread(target=_settle, args=(job, future), daemon=True).start()
    return future


def result_of(call: Future[Any], seconds: float | None = None) -> Any:
    """What a call returns, awaited if need be, or what it raises. A coroutine that runs out of time is cancelled."""
    started = time.monotonic()
    result = _within(call, seconds)
    if not inspect.isawaitable(result):
        return result
    outcome: Future[Any] = Future()
    task = asyncio.run_coroutine_threadsafe(_settle_awaited(result, outcome), event_loop())
    try:
        return _within(outcome, seconds and seconds - (time.monotonic() - started))
    finally:
        task.cancel()


def _within(future: Future[Any], seconds: float | None) -> Any:
    if not wait([future], seconds).done:
        raise TimedOut
    error = future.exception()
    if error is None or isinstance(error, Exception):
        return future.result()
    # A tool that parses a model's arguments, or runs its code, may well call sys.exit.
    raise RuntimeError(f"it ended with {error!r}").with_traceback(error.__traceback__)


def _settle(job: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)


async def _settle_awaited(awaitable: Awaitable[Any], future: Future[Any]) -> None:
    try:
        future.set_result(await awaitable)
    except BaseException as error:
        future.set_exception(error)
