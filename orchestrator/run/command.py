"""What the driver sends to a guard, and what comes back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from orchestrator.records import Json
from orchestrator.run.watched import Watched
from orchestrator.store.layout import ResultId, Root, SegmentPaths
from orchestrator.store.receipts import Attempt, FileRecords, Receipt

ATTEMPT_VARIABLE = "ORCHESTRATOR_ATTEMPT"
"""Names the attempt in the environment of all its processes, so that they can be found if their guard is killed."""


@dataclass(frozen=True)
class Command:
    attempt: Attempt
    marker: str
    root: Root
    segment: SegmentPaths
    cwd: Path
    python: str
    launch_env: dict[str, str] = field(repr=False)
    stage_env: dict[str, str] = field(repr=False)
    secrets: list[str] = field(repr=False)
    on_cluster: bool
    cpus: float
    gpus: list[str] | None
    """None where Ray chooses them."""
    gpu_locks: list[Path]
    timeout: float | None
    idle_timeout: float | None
    grace: float
    identity: Json
    watched: tuple[Watched, ...]
    seed: ResultId | None
    needed_outputs: FileRecords
    outputs: list[Path]
    metrics: Path
    figures: Path
    figures_source: str
    figures_required: bool

    @property
    def result(self) -> ResultId:
        return ResultId.parse(self.attempt.result)

    @property
    def log(self) -> Path:
        return self.segment.log(self.attempt.id)


Outcome = Receipt | Attempt | Literal["withdrawn", "edited"]
"""A success, a failure, or why nothing ran: it should be looked up again, or its inputs are not those keyed."""
