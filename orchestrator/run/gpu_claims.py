"""Keeps the embedded sweeps of one machine off each other's GPUs."""

import contextlib
import getpass
import os
from collections.abc import Collection
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.run.local_gpus import installed_gpus
from orchestrator.store.coordination import Lock, read_note

# Not under TMPDIR, which differs between users and jobs that share the GPUs.
_DEFAULT_FOLDER = "/tmp/orchestrator-gpu-locks"


class GpuClaims:
    """A claim starts as an exclusive lock, and is then shared with the guards, who keep it if the driver dies."""

    def __init__(self, devices: list[str], sweep: str) -> None:
        self.devices = devices
        self.holders: dict[int, str] = {}
        """Who has each GPU that this sweep wanted and could not get."""
        self._sweep = sweep
        self._folder = Path(os.environ.get("ORCHESTRATOR_GPU_LOCKS", _DEFAULT_FOLDER))
        self._locks: dict[int, Lock] = {}

    def lock_path(self, index: int) -> Path:
        device = self.devices[index]
        with contextlib.suppress(UsageError):
            device = installed_gpus().get(device, device)
        return self._folder / device.replace("/", "-")

    def claim_free(self) -> frozenset[int]:
        """Returns the GPUs that others hold."""
        self.holders = {}
        for index in set(range(len(self.devices))).difference(self._locks):
            path = self.lock_path(index)
            mask = os.umask(0)  # Other users' sweeps must be able to lock these files too.
            try:
                lock = Lock.acquire(path)
            finally:
                os.umask(mask)
            if lock is None:
                self.holders[index] = (read_note(path) or {}).get("holder", "another sweep")
                continue
            lock.write_note({"holder": f"sweep {self._sweep} (user {_user()}, pid {os.getpid()})"})
            lock.share()
            self._locks[index] = lock
        return frozenset(self.holders)

    def keep_only(self, used: Collection[int]) -> None:
        for index in set(self._locks).difference(used):
            self._locks.pop(index).release()


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        return str(os.getuid())
