"""The GPUs of this machine, and those of them that the embedded Ray may use."""

import contextlib
import functools
import os
import shutil
import subprocess
from typing import Any

from orchestrator.errors import UsageError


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


def describe_gpus(devices: list[str]) -> list[dict[str, Any]]:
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
