"""The states, and the shape of the records that a root stores. It imports nothing of ours, so all may import it.

Records are TypedDicts, so what `json.loads` returns is the record: a large manifest costs nothing more to load.
`NotRequired` marks a key that the files of an earlier release may lack.
"""

from typing import Any, Literal, NotRequired, TypedDict

Json = dict[str, Any]
"""An object whose keys are not ours: a user's config, a stage's result, a row of metrics, another run's file."""

StageState = Literal["pending", "queued", "running", "ok", "failed", "blocked", "pruned", "cancelled"]
TrialState = Literal["pending", "running", "ok", "failed", "pruned", "cancelled"]
FinalStatus = Literal["ok", "failed", "cancelled"]
SweepStatus = Literal[FinalStatus, "running", "queued", "interrupted"]
"""It is `queued` while its Slurm job waits."""
Reason = Literal["exit", "timeout", "oom", "missing_output", "worker_lost", "cancelled", "pruned"]
"""Why an attempt made no result."""
Scope = Literal["trial", "sweep"]
Goal = Literal["max", "min"]
RequireOf = Literal["all", "best"]

UNSETTLED: frozenset[StageState] = frozenset({"pending", "queued", "running"})
UNENDED: frozenset[SweepStatus] = frozenset({"running", "queued"})


class PlannedTrial(TypedDict):
    id: str
    params: Json
    model_id: str | None


class HalvingRound(TypedDict):
    budget: float
    trials: list[str]
    promoted: list[str] | None
    """Those of them that grow. None until the round has been judged, and in the last."""


class HalvingProgress(TypedDict):
    axis: str
    """The setting that says how far to go."""
    budgets: list[float]
    rounds: list[HalvingRound]
    """Those that have begun."""


class SweepHeader(TypedDict):
    """What a plan says about ranking and labelling its trials."""

    trials: list[PlannedTrial]
    metric: str | None
    goal: Goal
    average_over: list[str]
    require: list[str]
    require_of: NotRequired[RequireOf]
    budget: str | None
    device: str | None
    training_mode: str | None
    artifact_repo_id: str | None
    caveat: NotRequired[str | None]
    carried: NotRequired[list[PlannedTrial]]
    """Earlier launches' trials that still count, and that this one does not run."""
    group_size: NotRequired[int]
    """If any are carried: how many trials the sweep file's `average_over` axes give each setting."""
    order: NotRequired[list[str]]
    """The ids of both kinds of trial, if any are carried."""
    halving: NotRequired[HalvingProgress | None]


class SegmentHeader(SweepHeader):
    """`segment.json`: a launch, as it began."""

    started_at: float
    command_line: list[str]
    launch_folder: str
    root: str
    host: str
    git_commit: str | None
    git_dirty: bool | None
    versions: dict[str, str | None]
    search: NotRequired[Json | None]
    """The config's `sweep.search`."""
    recipe: Json
    """The config's files and overrides, from which a rerun plans."""
    journal_events: NotRequired[dict[str, int]]
    """How long its own journal was by then, and the one before, by segment. A shorter one has been cut."""
    forced: NotRequired[list[str]]
    """The stages of `--force`: in this rerun, and in the unfinished ones that it continues."""
    standing: NotRequired[dict[str, int]]
    """For each forced trial, the segment whose results stand until the new ones have finished."""


HEADLINE_METRICS = ("reward/all/mean", "reward", "loss")
"""Of a running stage's metrics, the first of these that it has is shown."""


class Progress(TypedDict):
    step: float
    total_steps: float | None
    seconds_left: float | None
    metrics: dict[str, float]


class ResourceRequest(TypedDict):
    cpus: float
    gpus: float
    memory: float | None
    gpu_memory: NotRequired[int]
    nodes: NotRequired[int]


class PartRow(TypedDict):
    """One node's command, in an attempt on several nodes."""

    log: str | None
    host: str | None
    gpus: list[str]
    returncode: int | None
    started_at: float | None
    finished_at: float | None
    elapsed_seconds: float | None


class StageEntry(TypedDict, total=False):
    """A stage in a journal, which fills it in a few keys at a time. Paths are relative to the root."""

    stage: str
    scope: Scope
    run_ids: list[str]
    state: StageState
    resources: ResourceRequest
    result: str
    """The `ResultId`."""
    path: str
    metrics: str
    """The path of the metrics by step, if the stage has chosen its own."""
    figures: Json | None
    """The content of the result file."""
    reused: bool
    cost_usd: float | None
    # Of the latest attempt.
    attempt: int | None
    args: list[str]
    overrides: list[str]
    log: str | None
    host: str | None
    gpus: list[str] | None
    started_at: float | None
    elapsed_seconds: float | None
    error_message: str | None
    failure_analysis: str | None
    gpu_share: float | None
    grew_from: str | None
    saved_seconds: float | None
    parts: list[PartRow] | None
    address: str | None
    """Of a service, while it is ready."""
    # Known only to a running driver.
    progress: Progress | None
    queue_reason: str | None
    runs_ahead: int


class Pruning(TypedDict):
    """At `step`, the trials' `value` was in `place` of `of`."""

    trials: list[str]
    step: int
    value: float
    place: int
    of: int


class PruningVerdict(Pruning):
    result: str
    settings: Json
    """The config's `sweep.prune`."""


class TrialRow(PlannedTrial):
    state: TrialState
    metric: float | None
    rank: int | None
    unlaunched: NotRequired[int]
    """How many seeds its group lacks, because only a narrowed launch has had it."""


class StageRow(TypedDict):
    """A distinct stage of the last segment, with its latest attempt."""

    stage: str
    scope: Scope
    run_ids: list[str]
    state: StageState
    key: str | None
    generation: int | None
    reused: bool
    path: str | None
    log: str | None
    metrics: NotRequired[str | None]
    result: Json | None
    """The content of the result file."""
    cost_usd: NotRequired[float | None]
    attempt: int | None
    args: list[str] | None
    overrides: list[str] | None
    resources: NotRequired[ResourceRequest | None]
    host: str | None
    gpus: list[str] | None
    gpu_share: NotRequired[float | None]
    started_at: float | None
    elapsed_seconds: float | None
    grew_from: NotRequired[str | None]
    """The shorter result, as `STAGE-KEY`, of which its folder began as a copy."""
    saved_seconds: NotRequired[float | None]
    """What that result took, with those that it grew from."""
    parts: NotRequired[list[PartRow] | None]
    """By rank, if it ran on several nodes."""
    progress: Progress | None
    queue_reason: str | None
    runs_ahead: int | None
    error_message: str | None
    failure_analysis: str | None


class ServiceRow(StageRow):
    """A service that the last segment has started, with its latest run. `ok` means that it was stopped in time."""

    address: str | None


class CommandRow(TypedDict):
    """An attempt that has ended or one part of it, or the reuse of a result that another sweep made."""

    args: list[str]
    returncode: int | None
    elapsed_seconds: float | None
    stage: str
    key: str
    generation: int
    run_ids: list[str]
    segment: int
    attempt: int
    reason: Reason | None
    log: str | None
    started_at: float
    finished_at: float | None
    host: str | None
    gpus: list[str]
    gpu_share: NotRequired[float | None]
    service: NotRequired[bool]
    part: NotRequired[int | None]
    """Its rank, if the attempt had several `nodes`. The reason and the diagnosis are those of the whole."""
    nodes: NotRequired[int]
    error_message: str | None
    failure_analysis: str | None


class SearchProgress(TypedDict):
    method: str
    budget: int
    used: int
    failure: str | None


class Rival(TypedDict):
    """A setting beside the winner. It is `close` unless it is surely `behind`."""

    trials: list[str]
    verdict: Literal["behind", "close", "unknown"]
    why: NotRequired[str]
    """Only if it is unknown, and the rest only if it is not."""
    lead: NotRequired[float]
    interval: NotRequired[list[float]]
    problems: NotRequired[int]
    runs: NotRequired[list[int]]
    """The winner's and its own."""


class Lead(TypedDict):
    file: str | None
    field: str | None
    rivals: list[Rival]
    """The runner-up first."""


class Standings(TypedDict):
    """The part of a manifest that depends on which trials are counted."""

    trials: list[TrialRow]
    stages: list[StageRow]
    completed_run_ids: list[str]
    best_run_id: str | None
    model_sweep: list[str]
    improved: bool | None
    anti_hacking_passed: bool | None
    required_gates: dict[str, bool | None]
    deciding_gates: NotRequired[dict[str, bool | None]]
    cost_usd: NotRequired[float | None]


class Manifest(Standings):
    """`status.json`. Paths are absolute."""

    schema_version: int
    status: SweepStatus
    started_at: float
    finished_at: float | None
    commands: list[CommandRow]
    services: NotRequired[list[ServiceRow]]
    artifact_repo_id: str | None
    training_mode: str | None
    sweep: str
    root: str
    segment: int
    segment_started_at: float
    budget: str | None
    device: str | None
    dashboard: str | None
    metric: str | None
    goal: Goal
    average_over: NotRequired[list[str]]
    require_of: NotRequired[RequireOf]
    lead: NotRequired[Lead | None]
    """Worked out when a launch ends, since it reads the stages' files."""
    caveat: NotRequired[str | None]
    notices: list[str]
    search: NotRequired[SearchProgress | None]
    pruned: NotRequired[list[Pruning]]
    halving: NotRequired[HalvingProgress | None]
    whole_sweep: NotRequired[Standings]
    """With the results that earlier launches have left standing, if there are any."""


class AdditionAnswer(TypedDict):
    """What a running driver says to `add`."""

    error: str | None
    lines: list[str]


class Acceptance(TypedDict):
    at: float
    user: str | None
    why: str


class Pin(TypedDict):
    experiment_id: str
    sweep: str
    trial: str
    pinned_at: float
    paths: list[str]


class ArchiveRecord(TypedDict):
    id: str
    bundle: str
    sweeps: list[str]
    results: list[str]
    finished_at: float | None


class LockNote(TypedDict, total=False):
    """Who holds a lock."""

    # A driver, on its sweep's lock.
    pid: int
    host: str
    starting: bool
    # A guard, on its result's lock. It gives `host` too.
    sweep: str
    marker: str
    node: str
    gpus: list[str]
    heartbeat: int
    # A service's guard, once it is ready.
    address: str
    exposed: bool
    # A driver, on a GPU's lock.
    holder: str
