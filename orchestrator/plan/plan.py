"""What planning produces."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from orchestrator.plan.config_files import Config
from orchestrator.plan.settings import SweepSettings
from orchestrator.plan.stage import StageSpec
from orchestrator.records import Json

UNSUGGESTED = "*"
FindingKind = Literal["note", "notice", "warning", "refusal"]
Params = Json
"""The value of each axis in one trial."""


@dataclass(frozen=True)
class Finding:
    """What a `check` command says of a stage whose arguments are sound."""

    kind: FindingKind
    text: str


Findings = dict[tuple[str, str], list[Finding]]
"""By trial and stage."""


class Addition(TypedDict):
    """What one `add` gave a sweep."""

    overrides: list[str]
    points: list[Params]
    amendments: list[list[str]]
    """For each point, the reruns' overrides that it starts with."""
    search_trials: int | None


@dataclass(frozen=True)
class Invocation:
    """All that it takes to plan a sweep again. Each segment saves its own, and a rerun starts from the last."""

    sweep: str
    overrides: list[str]
    files: dict[str, str] = field(default_factory=dict)
    axes: dict[str, list[Any]] = field(default_factory=dict)
    """The values that the axes had, since a glob may match more by now."""
    without_gpus: bool | None = None
    """Whether `sweep.without_gpus` applied. None until the first planning decides."""
    amendments: dict[str, list[str]] = field(default_factory=dict)
    """The overrides of reruns, by trial. Those under `UNSUGGESTED` are for trials that a search has yet to add."""
    added: list[Addition] = field(default_factory=list)
    zipped: list[list[str]] = field(default_factory=list)
    """The groups of axes that advance together, which `add` keeps to."""


@dataclass(frozen=True)
class Trial:
    id: str
    params: Params
    stages: dict[str, StageSpec]
    """Each after those that it needs. Sweep stages come last, as they would run if this trial were the best."""
    config: Config
    labels: dict[str, str | None]
    """The settings that the manifest records, such as `model_id` and `budget`."""
    amended: dict[str, list[str]] = field(default_factory=dict)
    """Which of the reruns' overrides changed each stage."""


@dataclass(frozen=True)
class Plan:
    invocation: Invocation
    settings: SweepSettings
    trials: list[Trial]
    config_yaml: str
    notices: list[str]
    probes: list[Trial] = field(default_factory=list)
    """Trials such as a search may add. They are checked, and not run."""
    findings: Findings = field(default_factory=dict)
    earlier: list[Trial] = field(default_factory=list)
    """The other trials of earlier launches, under the present config."""
    group_size: int = 1
    """How many trials the sweep file's own `average_over` axes give each setting."""
