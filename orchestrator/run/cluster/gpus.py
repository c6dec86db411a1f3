"""This machine's GPUs: which the embedded Ray may use, and the locks that keep two sweeps off the same one."""

import contextlib
import functools
import getpass
import os
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.records import Json
from orchestrator.store.coordination import Lock, read_note

# Not under TMPDIR, which differs between users and jobs that share the GPUs.
_LOCK_FOLDER = "/tmp/orchestrator-gpu-locks"


def visible_gpus(count: int | None) -> list[str]:
    """The embedded Ray's GPUs, as CUDA_VISIBLE_DEVICES names them. `count` is `cluster.gpus`."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return list(installed_gpus()) if count is None else [str(index) for index in range(count)]
    named = [name for word in setting.split(",") if (name := word.strip()) not in ("", "-1", "NoDevFiles")]
    if count is None:
        return [name for name in named if name in installed_gpus() or (installed_gpus() and not name.isdigit())]
    if count > len(named):
        raise UsageError(f"cluster.gpus is {count}, but CUDA_VISIBLE_DEVICES={setting} allows {len(named)}.")
    return named[:count]


@functools.cache
def installed_gpus() -> dict[str, str]:
    """UUIDs by index."""
    if not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except subprocess.SubprocessError as error:
        said = str(getattr(error, "stdout", "") or error).strip()
        if "No devices were found" in said:
            return {}
        raise UsageError(f"nvidia-smi fails ({said}). Mend the driver, or pass cluster.gpus=0 to use none.") from None
    return {index: uuid for index, _, uuid in (line.partition(", ") for line in listing.splitlines()) if uuid}


def describe_gpus(devices: list[str]) -> list[Json]:
    """What `check` commands are told of these devices. A logical GPU, with no card behind it, is left out."""
    cards = _cards() if devices and shutil.which("nvidia-smi") else []
    described = []
    for device in devices if cards else ():
        named = (card for card in cards if device == card["index"] or card.get("uuid", "").startswith(device))
        # A part of a card, as MIG makes, has a name that is not listed.
        card = next(named, None if device.isdigit() else {"driver_version": cards[0].get("driver_version", "")})
        if card is not None:
            mebibytes = _number(card.get("memory.total"))
            described.append(
                {
                    "name": card.get("name", device),
                    "memory_bytes": int(mebibytes * 2**20) if mebibytes else None,
                    "compute_capability": _number(card.get("compute_cap")),
                    "driver_version": card.get("driver_version") or None,
                }
            )
    return described


def card_sizes(devices: list[str], given: int | None) -> tuple[int, ...]:
    """In bytes, and 0 where it is not known. `given` is `cluster.gpu_memory`."""
    described = ([] if given else describe_gpus([device]) for device in devices)
    return tuple(given or next((card["memory_bytes"] for card in cards), None) or 0 for cards in described)


@functools.cache
def _cards() -> list[dict[str, str]]:
    fields = ["index", "uuid", "name", "memory.total", "driver_version", "compute_cap"]
    for asked in (fields, fields[:-1]):  # An old driver does not know the last.
        query = ["nvidia-smi", f"--query-gpu={','.join(asked)}", "--format=csv,noheader,nounits"]
        with contextlib.suppress(subprocess.SubprocessError):
            listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
            return [dict(zip(asked, line.split(", "), strict=False)) for line in listing.splitlines() if ", " in line]
    return []


def _number(text: str | None) -> float | None:
    try:
        return float(text or "")
    except ValueError:  # Such as [N/A], where the GPU shares the host's memory.
        return None


class GpuClaims:
    """A claim starts as an exclusive lock, and is then shared with the guards, who keep it if the driver dies."""

    def __init__(self, devices: list[str], sweep: str) -> None:
        self.devices = devices
        self.holders: dict[int, str] = {}
        """Who has each GPU that this sweep wanted and could not get."""
        self._sweep = sweep
        self._folder = Path(os.environ.get("ORCHESTRATOR_GPU_LOCKS", _LOCK_FOLDER))
        self._locks: dict[int, Lock] = {}

    def lock_path(self, index: int) -> Path:
        device = self.devices[index]
        with contextlib.suppress(UsageError):
            device = installed_gpus().get(device, device)
        return self._folder / device.replace("/", "-")

    def claim_free(self) -> frozenset[int]:
        """Claim every GPU that is free. Returns those that other sweeps hold."""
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
