"""Time, GPU hours and money, from a manifest."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from orchestrator.records import CommandRow, Manifest, StageRow
from orchestrator.store.history import REUSE

DRY_RUN_BUDGETS = ("smoke", "rehearsal")
"""They show that a sweep runs, not how good a model is."""


@dataclass(frozen=True)
class Spending:
    seconds: float = 0.0
    """Commands' running times added up, which is more than the clock's if they ran side by side."""
    gpu_hours: float = 0.0
    cost_usd: float | None = None
    """None if no stage reported a cost."""
    untimed: int = 0
    """Lost attempts, whose time is not known and so not counted."""
    unpriced: int = 0
    """Attempts at results that have been replaced, whose cost is no longer in the manifest."""

    @classmethod
    def total(cls, parts: Iterable["Spending"]) -> "Spending":
        parts = list(parts)
        costs = [part.cost_usd for part in parts if part.cost_usd is not None]
        return cls(
            seconds=sum((part.seconds for part in parts), 0.0),
            gpu_hours=sum((part.gpu_hours for part in parts), 0.0),
            cost_usd=sum(costs) if costs else None,
            untimed=sum(part.untimed for part in parts),
            unpriced=sum(part.unpriced for part in parts),
        )


def paid_by(manifests: Iterable[Manifest]) -> Spending:
    """What these sweeps ran themselves, in all their segments: every attempt once, and nothing that they reused."""
    parts: list[Spending] = []
    costs: dict[tuple[object, ...], float | None] = {}
    for manifest in manifests:
        taken = {result_of(row) for row in manifest["commands"] if _is_reuse(row)}
        own = [stage for stage in manifest["stages"] if result_of(stage) not in taken]
        parts += map(time_of, manifest["commands"])
        parts += [
            _time_of_latest(stage) for stage in (*own, *manifest.get("services", ())) if stage["state"] == "running"
        ]
        costs.update((result_of(stage), stage.get("cost_usd")) for stage in own)
        priced = {stage["stage"] for stage in manifest["stages"] if stage.get("cost_usd")}
        replaced = [row for row in manifest["commands"] if result_of(row) not in costs and not _is_reuse(row)]
        parts.append(Spending(unpriced=sum(row["stage"] in priced for row in replaced if _is_last_part(row))))
    return Spending.total([*parts, *(Spending(cost_usd=cost) for cost in costs.values())])


def price_of(stages: Iterable[StageRow]) -> Spending:
    """What the attempts that made these stages' results took, whoever ran them."""
    return Spending.total(replace(_time_of_latest(stage), cost_usd=stage.get("cost_usd")) for stage in stages)


def time_of(row: CommandRow) -> Spending:
    if (seconds := row["elapsed_seconds"]) is None:
        return Spending(untimed=int(row["reason"] == "worker_lost"))
    share = row.get("gpu_share")
    return Spending(seconds, seconds * (len(row["gpus"] or ()) if share is None else share) / 3600)


def _time_of_latest(stage: StageRow) -> Spending:
    # A reused result may have been made with other resources than are asked for now.
    held, asked = len(stage["gpus"] or ()), request["gpus"] if (request := stage.get("resources")) else 0
    asked = stage.get("gpu_share") or asked
    seconds = (stage["elapsed_seconds"] or 0.0) * (len(stage.get("parts") or ()) or 1)
    return Spending(seconds, seconds * (asked if held == 1 and 0 < asked < 1 else held) / 3600)


def _time_saved(stage: StageRow) -> Spending:
    return _time_of_latest({**stage, "elapsed_seconds": stage.get("saved_seconds")})


def saved_by_growing(stages: Iterable[StageRow]) -> Spending:
    """What the shorter results took, which these stages would have trained again."""
    return Spending.total(map(_time_saved, stages))


class TrialSpending:
    """What trials would have taken with no others beside them: what they share or reuse counts in full."""

    def __init__(self, manifest: Manifest) -> None:
        self._rows = manifest["commands"]
        self._stages = manifest["stages"]
        self._stages_of: dict[str, list[int]] = defaultdict(list)
        self._rows_by_key: dict[tuple[str, str | None], set[int]] = defaultdict(set)
        self._rows_by_trial: dict[tuple[str, str], set[int]] = defaultdict(set)
        for number, stage in enumerate(self._stages):
            for trial in stage["run_ids"] if stage["scope"] == "trial" else ():
                self._stages_of[trial].append(number)
        self._services_of: dict[str, set[int]] = defaultdict(set)
        for number, row in enumerate(self._rows):
            for trial in row["run_ids"] if row.get("service") else ():
                self._services_of[trial].add(number)
            self._rows_by_key[row["stage"], row["key"]].add(number)
            for trial in row["run_ids"]:
                self._rows_by_trial[row["stage"], trial].add(number)

    def of(self, trials: Iterable[str]) -> Spending:
        """What they share among themselves counts once."""
        attempts: set[int] = set()
        stages: set[int] = set()
        unlisted: set[int] = set()
        for trial in trials:
            attempts.update(self._services_of[trial])
            for number in self._stages_of[trial]:
                ours = self._attempts_at(self._stages[number], trial)
                attempts.update(ours)
                stages.add(number)
                if self._stages[number]["state"] == "running" or (ours and _is_reuse(self._rows[ours[-1]])):
                    unlisted.add(number)
        times = [time_of(self._rows[n]) for n in sorted(attempts)]
        times += [_time_of_latest(self._stages[n]) for n in sorted(unlisted)]
        times += [_time_saved(self._stages[n]) for n in sorted(stages)]
        return Spending.total([*times, *(Spending(cost_usd=self._stages[n].get("cost_usd")) for n in sorted(stages))])

    def _attempts_at(self, stage: StageRow, trial: str) -> list[int]:
        """The attempt that made the stage's result and the failures that led up to it, but no replaced result."""
        ours: list[int] = []
        name = stage["stage"]
        for number in sorted(self._rows_by_key[name, stage["key"]] | self._rows_by_trial[name, trial]):
            ours.append(number)
            if self._rows[number]["reason"] is None and _is_last_part(self._rows[number]):
                if result_of(self._rows[number]) == result_of(stage):
                    break
                ours = [n for n in ours if result_of(self._rows[n]) == result_of(stage)]
        return ours


def result_of(item: CommandRow | StageRow) -> tuple[object, ...]:
    return item["stage"], item["key"], item["generation"]


def _is_last_part(row: CommandRow) -> bool:
    return (row.get("part") or 0) == row.get("nodes", 1) - 1


def _is_reuse(row: CommandRow) -> bool:
    return row["args"][0] == REUSE
