"""The GPUs of this machine, and those of them that the embedded Ray may use."""

import functools
import os
import shutil
import subprocess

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
