"""What the planner tells a `check` command beside the argvs."""

import os
from pathlib import Path

from pydantic import BaseModel


class Gpu(BaseModel):
    name: str
    memory_bytes: int | None = None
    compute_capability: float | None = None
    driver_version: str | None = None


class Use(BaseModel):
    """One planned stage that runs an argv."""

    gpus: float = 0
    upstream: dict[str, list[str]] = {}
    """The argvs of the stages that it follows, by name."""


class Context(BaseModel):
    gpus: list[Gpu] = []
    """Those of this machine that the sweep will use. Empty on a joined cluster, and for logical GPUs."""
    uses: list[list[Use]] = []
    """For each argv."""


def read_context() -> Context:
    path = os.environ.get("ORCHESTRATOR_CHECK_CONTEXT")
    return Context.model_validate_json(Path(path).read_bytes()) if path else Context()
