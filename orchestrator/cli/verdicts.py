"""The summary's gates: how each stands, and each reason for a failure once."""

from orchestrator.cli.terminal import Terminal
from orchestrator.errors import printable
from orchestrator.formatting import names_in_short, stage_name, text
from orchestrator.records import Manifest, StageRow
from orchestrator.store.gates import BUILT_IN_GATES, holds
from orchestrator.store.metrics import value_at
from orchestrator.store.ranking import deciding_gates_of, groups_of, judged_trials, stages_by_trial, winners
from orchestrator.store.whole_sweep import whole_sweep

_MOST_ROWS = 10


def print_gates(terminal: Terminal, manifest: Manifest) -> None:
    launched, manifest = {trial["id"] for trial in manifest["trials"]}, whole_sweep(manifest)
    manifest["trials"] = judged_trials(manifest.get("average_over", []), manifest["trials"], launched)
    required, of_best = deciding_gates_of(manifest), manifest.get("require_of") == "best"
    names = list(dict.fromkeys([*BUILT_IN_GATES, *required]))
    best = {trial["id"] for trial in winners(manifest["trials"], manifest["best_run_id"])}
    completed = {trial["id"] for trial in manifest["trials"] if trial["state"] == "ok"}
    counted = [s for s in manifest["stages"] if s["scope"] == "sweep" or completed.intersection(s["run_ids"])]
    own = [stage for stage in counted if stage["scope"] == "sweep" or best.intersection(stage["run_ids"])]
    for name in names:
        measured = holds(name, (stage["result"] for stage in (own if of_best else counted)))
        in_best = holds(name, (stage["result"] for stage in own))
        left_null = _left_null(manifest, name, best if of_best else completed) if measured else []
        if measured is False:
            but = ", though not in the best trial" if in_best else ""
            terminal.line(f"GATE FAILED: {name}{' (required)' if name in required else ''}{but}", "bold red")
        elif measured and not left_null:
            terminal.line(f"Gate {name}: passed{' in the best trial' if of_best else ''}", "green")
        elif name in required and manifest["status"] != "running":
            where = f" in {names_in_short(left_null)}" if left_null else " in the best trial" if of_best else ""
            terminal.line(f"GATE FAILED: {name} is required, and nothing measured it{where}", "bold red")
        elif left_null:
            terminal.line(f"Gate {name}: not measured in {names_in_short(left_null)}", "yellow")
    for stage in [stage for stage in own if _failed(stage, names)][:_MOST_ROWS]:
        terminal.line(f"    {stage_name(stage)} failed {_failed(stage, names)}: {stage['path']}", "bold red")
        for reason in _reasons(stage):
            terminal.line(f"        {reason}", "red")
    said = set(map(id, own))
    _print_losers(terminal, [stage for stage in counted if id(stage) not in said], names, title=bool(best))
    if of_best and not required:
        terminal.line("sweep.require_of decides nothing, because sweep.require names no gate.")
    elif False in required.values() and all(holds(name, (stage["result"] for stage in own)) for name in required):
        terminal.line("With sweep.require_of=best, only the best trial's gates decide the exit code.", "dim")


def _print_losers(terminal: Terminal, stages: list[StageRow], names: list[str], *, title: bool) -> None:
    """A line for each, which those that failed alike share."""
    alike: dict[tuple[str, str, str], list[str]] = {}
    for stage in stages:
        if failed := _failed(stage, names):
            alike.setdefault((stage["stage"], failed, "; ".join(_reasons(stage))), []).extend(stage["run_ids"])
    if alike and title:
        terminal.line("Other trials that failed a gate:")
    for (name, failed, reasons), trials in list(alike.items())[:_MOST_ROWS]:
        terminal.line(f"    {name} [{names_in_short(trials)}] failed {failed}{reasons and ': '}{reasons}")
    if len(alike) > _MOST_ROWS:
        terminal.line(f"    and {len(alike) - _MOST_ROWS} more, which `results` shows")


def _failed(stage: StageRow, names: list[str]) -> str:
    return ", ".join(name for name in names if holds(name, [stage["result"]]) is False)


def _reasons(stage: StageRow) -> list[str]:
    given = value_at(stage["result"], "failures")
    reasons = given if isinstance(given, list) else [given] if isinstance(given, str) else []
    return list(dict.fromkeys(printable(text(reason)) for reason in reasons))


def _left_null(manifest: Manifest, name: str, judged: set[str]) -> list[str]:
    """The trials that did not measure a gate, although one with the same settings did."""
    stages = stages_by_trial(manifest["stages"])
    left = []
    for group in groups_of(manifest.get("average_over", []), manifest["trials"]):
        ended = [trial["id"] for trial in group if trial["state"] in ("ok", "failed")]
        null = [trial for trial in ended if holds(name, (s["result"] for s in stages[trial].values())) is None]
        left += null if judged.intersection(ended).difference(null) else []
    return left
