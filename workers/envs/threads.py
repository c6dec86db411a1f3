"""Runs an environment's calls side by side."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def concurrently(function: Callable[[T], R], items: Sequence[T], most: int) -> list[R]:
    """The results in order. The first failure is raised at once, and what has not begun by then never does."""
    if most <= 1 or len(items) <= 1:
        return [function(item) for item in items]
    futures: list[Future[R]] = [Future() for _ in items]
    waiting: queue.SimpleQueue[tuple[T, Future[R]]] = queue.SimpleQueue()
    for pair in zip(items, futures, strict=True):
        waiting.put(pair)

    def work() -> None:
        with suppress(queue.Empty):
            while True:
                item, future = waiting.get_nowait()
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function(item))
                    except BaseException as error:
                        future.set_exception(error)

    try:
        # Daemons, unlike an executor's threads, so that a call which hangs cannot keep a stopped stage alive.
        for _ in range(min(most, len(items))):
            threading.Thread(target=work, daemon=True).start()
        for future in as_completed(futures):
            future.result()
    finally:
        for future in futures:
            future.cancel()
    return [future.result() for future in futures]
