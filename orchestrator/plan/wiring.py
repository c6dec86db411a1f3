"""Works out what each stage needs, and refuses graphs that cannot run or whose outputs collide."""

import fnmatch
import functools
import glob
import graphlib
import itertools
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.argv import named_scripts, required_script
from orchestrator.plan.plan import Trial
from orchestrator.plan.services import refuse_misplaced_symbols, with_services
from orchestrator.plan.settings import PruneSettings
from orchestrator.plan.stage import StageSpec
from orchestrator.plan.symbols import filled

_Spec = TypeVar("_Spec", bound=StageSpec)


def wire(stages: dict[str, StageSpec], enabled: dict[str, bool]) -> dict[str, StageSpec]:
    """The stages with all their needs spelt out, each after those that it needs."""
    wired = {name: _wired(stage, stages, enabled) for name, stage in stages.items()}
    services = {service.name: service for stage in stages.values() for service in stage.services}
    services = {name: _wired(service, stages, enabled) for name, service in services.items()}
    for name, stage in wired.items() if services else ():
        wired[name] = with_services(stage, tuple(services[service.name] for service in stage.services))
    _wait_for_best_stages(wired)
    try:
        graphlib.TopologicalSorter({name: stage.needs for name, stage in wired.items()}).prepare()
    except graphlib.CycleError as error:
        raise UsageError(f"stages: these form a cycle: {' needs '.join(reversed(error.args[1]))}.") from None
    _add_wide_needs(wired)
    ordered: dict[str, StageSpec] = {}

    def place(name: str) -> None:
        if name not in ordered:
            for need in wired[name].needs:
                place(need)
            ordered[name] = wired[name]

    for name in sorted(wired, key=lambda name: wired[name].scope == "sweep"):
        place(name)
    return ordered


def overlap(pattern: str, output: str) -> bool:
    """Whether a file, folder or glob reaches into an output."""
    ours, theirs = _parts(pattern), _parts(output)
    if "**" in ours:
        if Path(output).suffix and ours.index("**") < len(theirs) and not fnmatch.fnmatchcase(theirs[-1], ours[-1]):
            return False
        ours = ours[: ours.index("**")]
    return all(a == b or fnmatch.fnmatchcase(b, a) for a, b in zip(ours, theirs, strict=False))


def refuse_colliding_outputs(trials: list[Trial]) -> None:
    writers = _distinct_writers(trials)
    readers: dict[str, str] = {}
    for ours, stage in writers:
        if "\0" not in stage.result and not stage.from_folder and readers.setdefault(stage.result, ours) != ours:
            raise UsageError(f"Outputs collide: {readers[stage.result]} and {ours} have one result, {stage.result}.")
    claims = sorted(
        (_parts(output), number, place, output)
        for number, (place, stage) in enumerate(writers)
        for output in stage.outputs
    )
    outer = None
    for claim in claims:
        if outer is None or claim[0][: len(outer[0])] != outer[0]:
            outer = claim
        elif claim[1] != outer[1]:
            raise UsageError(
                f"Outputs collide: {outer[2]} writes {filled(outer[3])}, and {claim[2]} writes {filled(claim[3])}. "
                "Give each a path of its own, with ${trial.id} or ${out:}."
            )


def _wired(stage: _Spec, stages: dict[str, StageSpec], enabled: dict[str, bool]) -> _Spec:
    place = stage.place
    if stage.from_folder:
        if "\0" in stage.from_folder or not Path(stage.from_folder).is_dir():
            raise _missing(f"{place}.from", filled(stage.from_folder), "folder")
        return stage
    symbols = stage.symbols()
    refuse_misplaced_symbols(stage, symbols)
    folders = sorted(name for kind, name in symbols if kind == "out" and name not in ("", stage.name))
    for name in (*stage.needs, *folders, *stage.uses):
        if name not in enabled:
            raise UsageError(f"{place}: there is no stage {name!r}.{near_match(name, enabled)}")
        if name in folders and not enabled[name]:
            raise UsageError(f"{place}: it uses ${{out:{name}}}, but {name} is not enabled.")
    if ("trials", "") in symbols and (stage.scope != "sweep" or stage.of_best):
        raise UsageError(f"{place}: only a stage with scope: sweep can use ${{trials:}}.")
    if any("\0out:" in output for output in stage.outputs):
        raise UsageError(f"{place}.outputs: these are paths outside stages' folders, so ${{out:}} cannot be in them.")

    writers = {name: other.outputs for name, other in stages.items() if other.outputs and name != stage.name}
    written = [output for outputs in writers.values() for output in outputs]
    scripts = [path for path in dict.fromkeys(named_scripts(stage.cmd)) if not _written(path, stage.outputs)]
    implied = [name for name, outputs in writers.items() for p in (*stage.inputs, *scripts) if _within(p, outputs)]
    for field, path in [*(("inputs", path) for path in stage.inputs), ("cmd", required_script(stage.cmd))]:
        if path and "\0" not in path and not _exists(path) and not _written(path, written):
            raise _missing(f"{place}.{field}", path, "file or folder")

    needs = tuple(name for name in dict.fromkeys([*stage.needs, *folders, *implied]) if enabled[name])
    for name in needs:
        if _phase(stage) < _phase(stages[name]):
            scope, first = ("best", "all trials") if stages[name].of_best else ("sweep", "all other stages")
            first = "all trials" if stage.scope == "trial" else first
            raise UsageError(f"{place}: it cannot need {name}, which has scope: {scope} and so runs after {first}.")
    own_code = [p for p in scripts if Path(p).is_file() and not _written(p, written)]
    uses = {name: globs for name, globs in stage.uses.items() if name in needs}
    return replace(stage, needs=needs, uses=uses, scripts=() if stage.version is not None else tuple(own_code))


def _phase(stage: StageSpec) -> int:
    return 0 if stage.scope == "trial" else 1 if stage.of_best else 2


def _wait_for_best_stages(stages: dict[str, StageSpec]) -> None:
    """Makes sweep stages need the `scope: best` stages, whose results they find among the best trial's."""
    of_best = [name for name, stage in stages.items() if stage.of_best]
    for name, stage in stages.items() if of_best else ():
        if stage.scope == "sweep" and not stage.of_best and not stage.from_folder:
            stages[name] = replace(stage, needs=tuple(dict.fromkeys([*stage.needs, *of_best])))


def refuse_uneven_best_stages(trials: list[Trial]) -> None:
    """All trials must have the same `scope: best` stages, which are planned before the best trial is known."""
    owned = [{name for name, stage in trial.stages.items() if stage.of_best} for trial in trials]
    for name in sorted(set().union(*owned) - set.intersection(*owned)):
        raise UsageError(
            f"stages.{name} has scope: best, but only some of the trials have it so. Set stages.{name}.scope=trial."
        )


def _add_wide_needs(stages: dict[str, StageSpec]) -> None:
    """An input such as `.` has outputs within it. It needs their writers, except those that come after it."""

    def reaches(name: str, target: str) -> bool:
        return name == target or any(reaches(need, target) for need in stages[name].needs)

    for name in reversed([name for name, stage in stages.items() if stage.inputs and not stage.from_folder]):
        for writer in [other for other in stages.values() if other.outputs and other.name not in stages[name].needs]:
            comes_after = reaches(writer.name, name) or _phase(writer) > _phase(stages[name])
            if not comes_after and any(_written(path, writer.outputs) for path in stages[name].inputs):
                stages[name] = replace(stages[name], needs=(*stages[name].needs, writer.name))


def _within(pattern: str, outputs: Iterable[str]) -> bool:
    depth = len(list(itertools.takewhile(lambda part: part != "**", _parts(pattern))))
    return any(overlap(pattern, output) and depth >= len(_parts(output)) for output in outputs)


def _written(pattern: str, outputs: Iterable[str]) -> bool:
    return any(overlap(pattern, output) for output in outputs)


def _parts(path: str) -> list[str]:
    absolute = path if path.startswith(("/", "\0")) else os.path.normpath(f"{Path.cwd()}/{path}")
    return absolute.split("/")


def _exists(pattern: str) -> bool:
    return Path(pattern).exists() or next(glob.iglob(pattern, recursive=True), None) is not None  # noqa: PTH207


def _missing(place: str, path: str, kind: str) -> UsageError:
    beside = [str(sibling) for sibling in Path(path).parent.glob("*")]
    hint = near_match(path, beside, list_all=False) or " If another stage writes it, list it in that stage's outputs."
    return UsageError(f"{place}: there is no {kind} {path!r} in {Path.cwd()}.{hint}")


def _distinct_writers(trials: list[Trial]) -> list[tuple[str, StageSpec]]:
    """One of each set of equal stages, after its name in a message. Empty if no stage writes to a fixed path."""
    if not any(s.outputs or "\0" not in s.result for trial in trials for s in trial.stages.values()):
        return []
    numbers: dict[str, int] = {}
    writers: dict[int, tuple[str, StageSpec]] = {}
    for trial in trials:
        ours: dict[str, int] = {}
        for name, stage in trial.stages.items():
            parts = [stage.identity(), stage.read_paths(), [ours[need] for need in stage.keyed_needs()]]
            signature = name if stage.scope == "sweep" else json.dumps(parts, sort_keys=True)
            ours[name] = numbers.setdefault(signature, len(numbers))
            writers.setdefault(ours[name], (f"stages.{name} of trial {trial.id}", stage))
    return list(writers.values())


def with_overlaps(trials: list[Trial]) -> list[Trial]:
    """Fills in each stage's `written_by_stages`."""
    outputs = sorted({output for trial in trials for stage in trial.stages.values() for output in stage.outputs})
    overlaps = functools.cache(lambda path: [out for out in outputs if "\0" not in out and overlap(path, out)])

    def marked(stage: _Spec) -> _Spec:
        written = tuple(output for path in stage.inputs for output in overlaps(path))
        return replace(stage, written_by_stages=written, services=tuple(map(marked, stage.services)))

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
