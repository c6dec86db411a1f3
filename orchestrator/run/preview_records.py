"""What `plan` shows, as plain values. A process that has never read a config can unpickle them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from orchestrator.formatting import counted, duration
from orchestrator.records import Json

# Ends that are closer than this say no more than the likely value does.
_NARROW = 1.25


@dataclass(frozen=True)
class Span:
    """What to expect. `most` is infinite where nothing bounds it."""

    least: float = 0.0
    likely: float = 0.0
    most: float = 0.0

    @staticmethod
    def exactly(value: float) -> "Span":
        return Span(value, value, value)

    def __add__(self, other: "Span") -> "Span":
        return Span(self.least + other.least, self.likely + other.likely, self.most + other.most)

    def __mul__(self, factor: float) -> "Span":
        return Span(self.least * factor, self.likely * factor, self.most * factor) if factor else Span()

    def words(self, say: Callable[[float], str] = duration) -> str:
        """Such as `about 5m40s`, `about 4m00s (2m10s to 9m00s)` or `about 30s or more`."""
        if self.most == math.inf:
            return f"about {say(self.likely)} or more" if self.likely else "unknown"
        is_narrow = self.most <= _NARROW * self.least or say(self.least) == say(self.most)
        return f"about {say(self.likely)}" + ("" if is_narrow else f" ({say(self.least)} to {say(self.most)})")


UNKNOWN = Span(0, 0, math.inf)


def covering(spans: Sequence[Span]) -> Span:
    """For what may turn out as any of them."""
    return Span(min(s.least for s in spans), fmean(s.likely for s in spans), max(s.most for s in spans))


@dataclass(frozen=True)
class Estimate:
    seconds: Span
    """On the clock, from the first stage's start to the last one's end."""
    gpu_hours: Span
    longest_path: tuple[str, ...]
    longest_path_seconds: Span
    unknown: tuple[str, ...]
    """The stages that have nothing to go by."""
    caveats: tuple[str, ...]


@dataclass(frozen=True)
class TrialPreview:
    id: str
    params: Json


@dataclass(frozen=True)
class ServicePreview:
    name: str
    resources: str
    command: str


@dataclass(frozen=True)
class StagePreview:
    """A distinct stage, which several trials may share."""

    stage: str
    name: str
    """With its trials, such as `sft [lr-0.1 +2]`."""
    trials: tuple[str, ...]
    action: Literal["run", "reuse", "skip"]
    why: str
    """Why it runs or is skipped, or the result that is reused."""
    resources: str
    command: str = ""
    """This and the rest are only for a stage that runs."""
    growth: str | None = None
    services: tuple[ServicePreview, ...] = ()
    findings: tuple[tuple[str, str], ...] = ()
    """What its check says: the kind, such as `note` or `warning`, and the text."""
    seconds: Span | None = None
    """None with nothing to go by."""


@dataclass(frozen=True, repr=False)
class Preview:
    sweep: str
    trials: tuple[TrialPreview, ...]
    stages: tuple[StagePreview, ...]
    notices: tuple[str, ...]
    """What a launch says first."""
    knock_on_notices: tuple[str, ...]
    """Those of the notices that only say that a stage runs again after one that does."""
    check_notices: tuple[str, ...]
    warnings: tuple[str, ...]
    refusals: tuple[str, ...]
    """If there are any, a launch would not start."""
    estimate: Estimate | None
    """None if nothing would run."""
    batch_script: str | None = None
    """What a launch would submit to Slurm."""

    def __repr__(self) -> str:
        to_run = counted(sum(stage.action == "run" for stage in self.stages), "stage")
        more = f", time {self.estimate.seconds.words()}" if self.estimate else ""
        more += ", refused" * bool(self.refusals)
        return f"<Preview of {self.sweep}: {counted(len(self.trials), 'trial')}, {to_run} to run{more}>"
