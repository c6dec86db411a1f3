"""What the scheduler is told has happened, and what it asks to have done."""

from dataclasses import dataclass
from typing import Literal

from orchestrator.run.scheduling.placement import Demand, Placement, Service

FinalState = Literal["ok", "failed", "blocked", "cancelled", "pruned"]


@dataclass(frozen=True)
class CacheMiss:
    """A look-up found no result, and nobody else making it."""

    job: str
    demand: Demand | None = None
    """What it needs now, if that may have changed."""


@dataclass(frozen=True)
class Succeeded:
    job: str


@dataclass(frozen=True)
class Failed:
    job: str
    lost: bool = False
    """Its Ray worker or node died. That costs none of its retries."""
    for_good: bool = False


@dataclass(frozen=True)
class Deferred:
    """Nothing was tried. Look again later."""

    job: str
    seconds: float


@dataclass(frozen=True)
class ServiceReady:
    service: Service


@dataclass(frozen=True)
class ServiceOutdated:
    """Its users go on, and later ones get a new run of it."""

    service: Service


@dataclass(frozen=True)
class ServiceEnded:
    service: Service


@dataclass(frozen=True)
class LookUp:
    job: str


@dataclass(frozen=True)
class Start:
    job: str
    placement: Placement


@dataclass(frozen=True)
class Stop:
    job: str
    state: FinalState | Literal["service_lost"]


@dataclass(frozen=True)
class StartService:
    service: Service
    placement: Placement
    first_user: str


@dataclass(frozen=True)
class StopService:
    service: Service


@dataclass(frozen=True)
class BackOff:
    job: str
    seconds: float


@dataclass(frozen=True)
class Settle:
    """The job has reached its final state."""

    job: str
    state: FinalState


Event = CacheMiss | Succeeded | Failed | Deferred
ServiceEvent = ServiceReady | ServiceOutdated | ServiceEnded
JobAction = LookUp | Start | Stop | BackOff | Settle
Action = JobAction | StartService | StopService
