"""How many parameters a trial's model has."""

import functools
import json
import math
from pathlib import Path

from orchestrator.report.words import finite
from orchestrator.store.documents import Json

_MOST_HEADER_BYTES = 16 << 20


def parameter_count(stages: dict[str, Json]) -> float | None:
    """A stage's figure `parameters`, or else a count of the weights that `fetch` got. Never a guess from a name."""
    for stage in stages.values():
        if (count := finite((stage["result"] or {}).get("parameters"))) and count > 0:
            return count
    folder = stages.get("fetch", {}).get("path")
    return _weights_in(Path(folder, "model")) if folder else None


def in_short(count: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if count >= pair[0]), (1, ""))
    return f"{count / size:.3g}{suffix}"


@functools.cache
def _weights_in(folder: Path) -> float | None:
    """A safetensors file starts with the length of a JSON header, which holds every tensor's shape."""
    count = 0
    try:
        for path in filter(Path.is_file, folder.glob("*.safetensors")):
            with path.open("rb") as file:
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MOST_HEADER_BYTES)))
            count += sum(
                math.prod(map(int, tensor["shape"])) for name, tensor in header.items() if name != "__metadata__"
            )
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
    return finite(count) if count > 0 else None
