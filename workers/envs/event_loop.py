"""The event loops on which the user's coroutines run."""

import asyncio
import functools
import threading
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_starting, _running = threading.Lock(), threading.Lock()


def event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, since a module's async client is tied to the loop on which it was first used."""
    with _starting:
        return _started()


def run_here(awaitable: Awaitable[T]) -> T:
    """Like `asyncio.run`, in the caller's thread, but all calls share a loop, which an async client needs."""
    with _running:
        return _shared_by_callers().run_until_complete(awaitable)


_shared_by_callers = functools.cache(asyncio.new_event_loop)


@functools.cache
def _started() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    # A daemon, so that a call which hangs cannot keep a stopped stage alive.
    threading.Thread(target=_serve, args=(loop,), daemon=True).start()
    return loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit):  # It comes from a task of the user's, and whoever awaits that gets it too.
            loop.run_forever()
