"""How many parameters a trial's model has. Never a guess from a name."""

import functools
import json
import math
from pathlib import Path

from orchestrator.formatting import finite
from orchestrator.records import StageRow

_MOST_HEADER_BYTES = 16 << 20


def parameter_count(stages: dict[str, StageRow]) -> float | None:
    """`parameters` in a stage's result, or else a count of the weights that an earlier release's `fetch` got."""
    for stage in stages.values():
        if (count := finite((stage["result"] or {}).get("parameters"))) and count > 0:
            return count
    if "fetch" not in stages or not (folder := stages["fetch"]["path"]):
        return None
    result = stages["fetch"]["result"] or {}
    if result.get("source") != "hub":
        return _weights_in(Path(folder, "model"))
    names = tuple(map(str, result["files"])) if isinstance(result.get("files"), list) else None
    snapshot = _snapshot(str(result.get("model")), str(result.get("revision")))
    return _weights_in(snapshot, names) if snapshot else None


@functools.cache
def _snapshot(model: str, commit: str) -> Path | None:
    """A Hub model's weights stay in the Hub's cache. This asks no server."""
    from huggingface_hub import try_to_load_from_cache  # Slow to import.

    try:
        config = try_to_load_from_cache(model, "config.json", revision=commit)
    except (OSError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


@functools.cache
def _weights_in(folder: Path, names: tuple[str, ...] | None = None) -> float | None:
    """A safetensors file starts with the length of a JSON header, which holds every tensor's shape."""
    count = 0
    try:
        present = filter(Path.is_file, folder.glob("*.safetensors"))
        for path in [folder / name for name in names if name.endswith(".safetensors")] if names else present:
            with path.open("rb") as file:
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MOST_HEADER_BYTES)))
            count += sum(
                math.prod(map(int, tensor["shape"])) for name, tensor in header.items() if name != "__metadata__"
            )
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
    return finite(count) if count > 0 else None
