"""What follows from the trials once they have ended: the sweep stages' inputs, and the sweep's status."""

from orchestrator.errors import near_match
from orchestrator.records import FinalStatus, StageEntry, TrialRow
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.recording.recorder import Recorder
from orchestrator.store.documents import replace_document
from orchestrator.store.history import History
from orchestrator.store.ranking import best_trial, deciding_gates, judged_trials, ranked_trials, stages_by_trial
from orchestrator.store.trainer_state import missing_figure_hint
from orchestrator.store.whole_sweep import all_that_stands, entries_of, with_carried_trials


def prepare_sweep_stages(graph: Graph, recorder: Recorder, *, cancelled: bool) -> list[Node]:
    """Returns those to run, bound to the best trial. If they cannot run, their final state is recorded instead."""
    segment = recorder.segment
    trials = ranked_trials(with_carried_trials(segment.header), segment.stages.values())
    if warning := _unranked_warning(graph.history, trials):
        recorder.notice(warning)
    nodes = [node for node in graph.sweep_nodes.values() if not node.finished]
    best = best_trial(segment.header, trials)
    unreplaced = [t["id"] for t in trials if t["state"] != "ok" and t["id"] in segment.header.get("standing", ())]
    if unreplaced:
        others = f" and {len(unreplaced) - 1} more" if unreplaced[1:] else ""
        recorder.notice(f"The earlier results of {unreplaced[0]}{others} stand until the forced run has finished.")
    if nodes and best and not cancelled and not unreplaced:
        graph.bind_sweep_stages(best["id"], trials)
        write_trials_file(graph)
        return nodes
    for node in nodes:
        if not cancelled and not unreplaced and any(trial["state"] == "ok" for trial in trials):
            analysis = "No trial can be called the best. Rerun with sweep.metric=STAGE.KEY."
            recorder.update(node, "failed", state="failed", error_message=warning, failure_analysis=analysis)
        else:
            recorder.update(node, state="cancelled" if cancelled else "blocked")
    return []


def write_trials_file(graph: Graph) -> None:
    """The file that `${trials:}` names. There must be a best trial."""
    history, segment = graph.history, graph.history.segments[-1]
    trials = ranked_trials(with_carried_trials(segment.header), segment.stages.values())
    winner = best_trial(segment.header, trials)
    assert winner is not None
    best, stages = winner["id"], stages_by_trial(segment.stages.values())
    stages[best] |= {name: segment.stages[node.id] for name, node in graph.sweep_nodes.items() if node.spec.of_best}

    def described(entry: StageEntry) -> dict[str, object]:
        path = str(history.root.folder / entry["path"]) if entry["state"] == "ok" else None
        shown = {name: entry.get(name) for name in ("state", "args", "elapsed_seconds")}
        return {**shown, "path": path, "result": entry.get("figures")}

    document = {
        "sweep": history.sweep.name,
        "metric": segment.header["metric"],
        "goal": segment.header["goal"],
        "best": best,
        "budget": next(trial.labels["budget"] for trial in graph.all_trials() if trial.id == best),
        "trials": [{**t, "stages": {name: described(e) for name, e in stages[t["id"]].items()}} for t in trials],
    }
    replace_document(segment.paths.trials, document, indent=2)


def _unranked_warning(history: History, trials: list[TrialRow]) -> str | None:
    segment = history.segments[-1]
    unranked = [trial["id"] for trial in trials if trial["state"] == "ok" and trial["metric"] is None]
    if not (metric := segment.header["metric"]) or not unranked:
        return None
    stage, _, key = metric.partition(".")
    result = stages_by_trial(segment.stages.values())[unranked[0]].get(stage, {}).get("figures") or {}
    others = f" and {len(unranked) - 1} more" if len(unranked) > 1 else ""
    hint = "" if key in result else near_match(key, result) + missing_figure_hint(result, key)
    return f"sweep.metric: the result of {stage} has no number {key!r} in trial {unranked[0]}{others}.{hint}"


def final_status(history: History, *, cancelled: bool, searching: bool, only: set[str] | None = None) -> FinalStatus:
    """The status of the whole sweep, or of `only` these trials and the sweep stages."""
    header, everything = history.segments[-1].header, list(history.segments[-1].stages.values())
    launched = {trial["id"] for trial in header["trials"]}
    entries = entries_of(launched, everything)
    states = {e["state"] for e in entries if only is None or e["scope"] == "sweep" or only.intersection(e["run_ids"])}
    if ("failed" in states or history.segments[-1].search_failure) and not cancelled:
        return "failed"
    if states - {"ok", "pruned"} or searching:
        return "cancelled"
    whole, entries = all_that_stands(history, everything) or (header, entries)
    trials = judged_trials(header["average_over"], ranked_trials(whole, entries), launched)
    # Any of the launch's trials that has failed by now lies outside `only`.
    trials = [trial for trial in trials if trial["state"] != "failed" or trial["id"] not in launched]
    return "ok" if all(deciding_gates(header, trials, entries).values()) else "failed"
