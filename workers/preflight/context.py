"""What the planner tells a `check` command beside the argvs."""

import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

_MIN_BF16_CAPABILITY = 8.0


class Gpu(BaseModel):
    name: str
    memory_bytes: int | None = None
    compute_capability: float | None = None
    driver_version: str | None = None


class Use(BaseModel):
    """One planned stage or service that runs an argv."""

    gpus: float = 0
    """On each node."""
    nodes: int = 1
    gpu_memory: Literal["auto"] | int | None = None
    upstream: dict[str, list[str]] = {}
    """The argvs of the stages that it follows, by name."""
    services: dict[str, list[str]] = {}
    """The argvs of the services that it names."""
    watched_metric: str | None = None
    """`sweep.prune.metric`, if pruning watches this stage's metrics."""

    @property
    def asks_for_estimate(self) -> bool:
        return self.gpu_memory == "auto" and self.gpus == 1 and self.nodes == 1

    def share_of(self, card: int | None) -> float:
        """How much of a card it gets, unless the check gives a figure."""
        return min(1.0, self.gpu_memory / card if card and isinstance(self.gpu_memory, int) else self.gpus)


class Context(BaseModel):
    gpus: list[Gpu] = []
    """Those of this machine that the sweep will use. Empty on a joined cluster, and for logical GPUs."""
    cards: int = 0
    """Logical ones too. 0 on a joined cluster."""
    card_bytes: int | None = None
    """Of the smallest card, since a stage may get any."""
    uses: list[list[Use]] = []
    """For each argv."""

    @property
    def card_name(self) -> str:
        sized = [gpu for gpu in self.gpus if gpu.memory_bytes]
        return min(sized, key=lambda gpu: gpu.memory_bytes or 0).name if sized else "GPU"

    @property
    def has_bf16(self) -> bool:
        return all((gpu.compute_capability or _MIN_BF16_CAPABILITY) >= _MIN_BF16_CAPABILITY for gpu in self.gpus)


def read_context() -> Context:
    path = os.environ.get("ORCHESTRATOR_CHECK_CONTEXT")
    return Context.model_validate_json(Path(path).read_bytes()) if path else Context()
