"""Starts the relay, and ends all of Ray's processes when the relay or the driver is gone."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time

import psutil

from orchestrator.run.guard.processes import adopt_orphans, descendants, reap, signal_all

_GOODBYE_SECONDS = 5.0


def keep(lifeline: int, channel: int, scratch: str) -> None:
    adopt_orphans()
    # A signal meant for the driver may come here too, and this is the process that must outlast the others.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    relay = subprocess.Popen([sys.executable, "-m", "orchestrator.run.cluster.relay", str(channel)], pass_fds=[channel])
    os.close(channel)
    relay_ended = False
    while not relay_ended and not select.select([lifeline], [], [], 0.1)[0]:
        relay_ended = relay.pid in reap()[0]
    if not relay_ended and not scratch:
        # On a shared cluster, a job that leaves properly shows as finished.
        with contextlib.suppress(subprocess.TimeoutExpired):
            relay.wait(_GOODBYE_SECONDS)
    end_descendants()
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)


def end_descendants() -> None:
    while reap()[1]:
        signal_all(_all_but_guards(), signal.SIGKILL)
        time.sleep(0.03)


def _all_but_guards() -> set[psutil.Process]:
    """Guards notice that their workers are gone, give their commands their grace, and then end."""
    doomed = set(descendants())
    for process in list(doomed):
        with contextlib.suppress(psutil.Error):
            if "orchestrator.run.guard" in process.cmdline():
                doomed -= {process, *process.children(recursive=True)}
    return doomed


if __name__ == "__main__":
    keep(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
