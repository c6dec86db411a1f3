"""Lets SIGTERM end a run at a point where its state is whole."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Interrupted(BaseException):
    """Not an `Exception`, or a reward function's error handling would swallow it."""


@dataclass
class StopRequest:
    made: bool = False
    _interrupts: bool = False

    @contextmanager
    def interrupting(self, allowed: bool) -> Iterator[None]:
        """Within this, a request raises `Interrupted` at once. Elsewhere it only sets `made`."""
        self._interrupts = allowed
        try:
            if allowed and self.made:
                raise Interrupted
            yield
        finally:
            self._interrupts = False

    def make(self, *_: object) -> None:
        self.made = True
        if self._interrupts:
            self._interrupts = False
            raise Interrupted


@contextmanager
def stop_on_sigterm() -> Iterator[StopRequest]:
    request = StopRequest()
    previous = signal.signal(signal.SIGTERM, request.make)
    try:
        yield request
    finally:
        signal.signal(signal.SIGTERM, previous)
