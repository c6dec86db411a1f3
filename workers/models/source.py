"""Finds the weights and the adapter that a stage's folder arguments stand for."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workers.models.weights import download
from workers.stage.errors import StageError
from workers.stage.files import result_if_any


@dataclass(frozen=True)
class ModelSource:
    id: str
    folder: Path
    revision: str | None = None
    miniature: bool = False

    def figures(self) -> dict[str, Any]:
        """What a result says about the model that it was measured on."""
        return {"model": self.id, "revision": self.revision, "miniature": self.miniature}


def find_model(folder: Path) -> ModelSource:
    """`folder` is the result of `fetch`, or a Transformers model itself."""
    if (folder / "config.json").is_file():
        return ModelSource(str(folder), folder)
    fetched = result_if_any(folder)
    if "source" not in fetched:
        raise StageError(
            f"{folder} holds no model. Get one with: python -m workers.fetch --id ID --output-dir {folder}"
        )
    if fetched["source"] == "hub":
        # A node whose cache lacks the commit downloads it.
        weights = download(fetched["model"], fetched["revision"], fetched["files"])
    else:
        weights = folder / "model"
    return ModelSource(fetched["model"], weights, fetched["revision"], fetched["source"] == "miniature")


def find_adapter(folder: Path) -> Path:
    """`folder` is the result of `sft` or `rl`, or a PEFT adapter itself."""
    for candidate in (folder / "adapter", folder):
        if (candidate / "adapter_config.json").is_file() and any(candidate.glob("adapter_model.*")):
            return candidate
    raise StageError(f"{folder} holds no adapter. Name the folder of a finished sft or rl stage, or of a PEFT adapter.")


def adapter_digest(folder: Path) -> str:
    """Stands for an adapter's weights."""
    with max(find_adapter(folder).glob("adapter_model.*")).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
