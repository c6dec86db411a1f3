"""What trials write outside their stages' folders, where one can get in another's way."""

import json
from dataclasses import replace

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.plan import Trial
from orchestrator.plan.search_settings import PruneSettings
from orchestrator.plan.stage import StageSpec
from orchestrator.plan.wiring import overlap


def distinct_writers(trials: list[Trial]) -> list[tuple[str, StageSpec]]:
    if not any(s.outputs or "\0" not in s.result for trial in trials for s in trial.stages.values()):
        return []
    numbers: dict[str, int] = {}
    writers: dict[int, tuple[str, StageSpec]] = {}
    for trial in trials:
        ours: dict[str, int] = {}
        for name, stage in trial.stages.items():
            makeup = [stage.identity(), stage.read_paths(), [ours[need] for need in stage.needs]]
            signature = name if stage.scope == "sweep" else json.dumps(makeup, sort_keys=True)
            ours[name] = numbers.setdefault(signature, len(numbers))
            writers.setdefault(ours[name], (trial.id, stage))
    return list(writers.values())


def with_overlaps(trials: list[Trial]) -> list[Trial]:
    outputs = sorted({output for trial in trials for stage in trial.stages.values() for output in stage.outputs})
    overlaps: dict[str, list[str]] = {}

    def marked(stage: StageSpec) -> StageSpec:
        for path in stage.inputs:
            if path not in overlaps:
                overlaps[path] = [output for output in outputs if "\0" not in output and overlap(path, output)]
        return replace(stage, written_by_stages=tuple(output for path in stage.inputs for output in overlaps[path]))

    if not outputs:
        return trials
    return [replace(trial, stages={name: marked(stage) for name, stage in trial.stages.items()}) for trial in trials]


def refuse_unprunable(prune: PruneSettings, trials: list[Trial]) -> None:
    """Each stage that is watched needs a metrics file of its own."""
    stages = [trial.stages[prune.stage] for trial in trials if prune.stage in trial.stages]
    if not stages or stages[0].scope == "sweep":
        names = [name for name, stage in trials[0].stages.items() if stage.scope == "trial"]
        raise UsageError(
            f"sweep.prune.stage: the trials have no stage {prune.stage!r}.{near_match(prune.stage, names)}"
        )
    writers: dict[str, StageSpec] = {}
    for stage in stages:
        if "\0out:\0" not in stage.metrics and writers.setdefault(stage.metrics, stage).identity() != stage.identity():
            raise UsageError(
                f"stages.{stage.name}.metrics: several trials write this one file, so sweep.prune cannot tell their "
                "curves apart. Give each a path of its own, with ${trial.id} or ${out:}."
            )
