"""Keeps hold of all the processes that this one starts, however they detach themselves."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterable

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes our child, not init's. Only Linux offers this."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap() -> tuple[dict[int, int], bool]:
    """The return codes of the children that have ended, and whether any child is left."""
    ended: dict[int, int] = {}
    try:
        while (status := os.waitpid(-1, os.WNOHANG))[0]:
            ended[status[0]] = os.waitstatus_to_exitcode(status[1])
    except ChildProcessError:
        return ended, False
    return ended, True


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def signal_all(processes: Iterable[psutil.Process], *signals: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            for number in signals:
                process.send_signal(number)
