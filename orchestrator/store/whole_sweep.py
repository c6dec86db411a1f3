"""A sweep is all its trials: the last launch's, and earlier ones whose results still hold."""

from collections.abc import Collection, Iterable
from typing import cast

from orchestrator.records import Manifest, PlannedTrial, StageEntry, SweepHeader
from orchestrator.store.history import History
from orchestrator.store.ranking import stages_by_trial, trial_state


def whole_sweep(manifest: Manifest) -> Manifest:
    """The manifest as it would be had the last launch covered every trial."""
    return cast(Manifest, {**manifest, **manifest.get("whole_sweep", {})})


def with_carried_trials(header: SweepHeader, left_out: Collection[str] = ()) -> SweepHeader:
    """In an order that narrowing does not change, since the first of tied trials is the best."""
    trials: list[PlannedTrial] = [*header["trials"], *header.get("carried", ())]
    places = {trial: place for place, trial in enumerate(header.get("order", ()))}
    trials.sort(key=lambda trial: places.get(trial["id"], len(places)))
    return {**header, "trials": [trial for trial in trials if trial["id"] not in left_out]}


def entries_of(trials: Collection[str], entries: Iterable[StageEntry]) -> list[StageEntry]:
    """Sweep stages, and the stages of these trials as if no others shared them."""
    own: Iterable[StageEntry] = (
        {**entry, "run_ids": [trial for trial in entry["run_ids"] if trial in trials]}
        if entry["scope"] == "trial"
        else entry
        for entry in entries
    )
    return [entry for entry in own if entry["run_ids"] or entry["scope"] == "sweep"]


def all_that_stands(history: History, entries: list[StageEntry]) -> tuple[SweepHeader, list[StageEntry]] | None:
    """The header and stages of all trials that count. None if those are the last launch's, which has `entries`."""
    segment, by_trial = history.segments[-1], stages_by_trial(entries)
    carried = {trial["id"] for trial in segment.header.get("carried", ())}
    lost = {trial for trial in carried if segment.damage or not _are_there(history, by_trial[trial].values())}
    earlier: list[StageEntry] = []
    for before in history.segments[:-1]:
        if waiting := [t for t, number in segment.header.get("standing", {}).items() if number == before.paths.number]:
            stages = stages_by_trial(before.stages.values())
            ours = {t for t in waiting if trial_state(by_trial[t]) != "ok" and _are_there(history, stages[t].values())}
            earlier += [entry for entry in entries_of(ours, before.stages.values()) if entry["scope"] == "trial"]
    if not earlier and carried == lost:
        return None
    header = with_carried_trials(segment.header, lost)
    present = {trial["id"] for trial in header["trials"]} - {trial for entry in earlier for trial in entry["run_ids"]}
    return header, _joined([*entries_of(present, entries), *earlier])


def _are_there(history: History, entries: Iterable[StageEntry]) -> bool:
    """Whether the finished stages still have their folders, which `gc --dropped` may have freed."""
    return all((history.root.folder / entry["path"]).exists() for entry in entries if entry["state"] == "ok")


def _joined(entries: list[StageEntry]) -> list[StageEntry]:
    """A result that two segments have is one stage."""
    joined: dict[object, StageEntry] = {}
    for number, entry in enumerate(entries):
        name = entry["result"] if entry["state"] == "ok" else number
        joined[name] = (
            {**joined[name], "run_ids": joined[name]["run_ids"] + entry["run_ids"]} if name in joined else entry
        )
    return list(joined.values())
