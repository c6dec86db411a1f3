"""What the driver and the relay say to each other."""

from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.plan.resources import ClusterSettings, Resources
from orchestrator.run.scheduling.placement import Machine

PACKAGE_PARENT = str(Path(__file__).resolve().parents[3])
"""Helper processes start here, so that they import this very package and nothing of the user's."""


@dataclass(frozen=True)
class Connect:
    settings: ClusterSettings
    cards: tuple[int, ...]
    """The embedded Ray's GPUs, by their sizes."""
    scratch: Path | None
    paths: dict[str, str]
    """What every node must see, by its name in an error message."""


@dataclass(frozen=True)
class Submit:
    id: str
    name: str
    resources: Resources
    machine: str
    is_pinned: bool
    """No other machine will do."""
    log: str
    payload: bytes = field(repr=False)
    """The pickled `Command`, which only the guard reads."""


@dataclass(frozen=True)
class SubmitTogether:
    """The parts of a stage, which get distinct nodes at once."""

    parts: list[Submit]


@dataclass(frozen=True)
class Abort:
    id: str


@dataclass(frozen=True)
class Shortage:
    """The requests that wait for resources, for an autoscaler to see."""

    requests: list[Resources]


@dataclass(frozen=True)
class Gauges:
    sweep: str
    stage_counts: dict[str, int]
    metrics: dict[tuple[str, str, str], float]
    """By trial, stage and name."""


@dataclass(frozen=True)
class Ready:
    dashboard: str | None
    machines: list[Machine]
    node_types: list[Machine] | None
    """What an autoscaler can add. None if there is none, and empty if it does not say."""


@dataclass(frozen=True)
class Refused:
    message: str


@dataclass(frozen=True)
class MachinesChanged:
    machines: list[Machine]
    problems: list[str]


@dataclass(frozen=True)
class TaskReturned:
    id: str
    payload: bytes
    """The pickled `Outcome`."""


@dataclass(frozen=True)
class TaskLost:
    id: str
    detail: str
    out_of_memory: bool = False


@dataclass(frozen=True)
class RelayEnded:
    """The relay has ended, and with it every task."""


Request = Submit | SubmitTogether | Abort | Shortage | Gauges
Update = MachinesChanged | TaskReturned | TaskLost | RelayEnded
