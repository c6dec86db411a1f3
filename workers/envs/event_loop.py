"""The event loop on which the user's coroutines run."""

import asyncio
import functools
import threading
from contextlib import suppress

_starting = threading.Lock()


def event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, since a module's async client is tied to the loop on which it was first used."""
    with _starting:
        return _started()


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
