"""A sweep at a glance: trials by stages, and what is running or waiting."""

import time
from collections import Counter
from collections.abc import Iterator

from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table
from rich.text import Text

from orchestrator.errors import printable
from orchestrator.formatting import counted, duration, short_number, stage_name
from orchestrator.records import HEADLINE_METRICS, Manifest, ServiceRow, StageRow, StageState, SweepStatus, TrialState
from orchestrator.store.ranking import stages_by_trial

_MARK_AND_STYLE: dict[StageState, tuple[str, str]] = {
    "failed": ("X", "bold red"),
    "running": (">", "bold cyan"),
    "ok": ("+", "green"),
    "queued": ("~", "yellow"),
    "pending": (".", "dim"),
    "blocked": ("-", "red"),
    "pruned": ("|", "blue"),
    "cancelled": ("/", "magenta"),
}
STYLES: dict[StageState | SweepStatus, str] = {state: style for state, (_, style) in _MARK_AND_STYLE.items()}
STYLES["interrupted"] = STYLES["failed"]
_ATTENTION: tuple[TrialState, ...] = ("running", "failed", "cancelled", "pending", "ok", "pruned")
_NARROWEST_ID = 20


class Board:
    """With `fit_screen`, it shows the trials that most need attention and counts the rest."""

    def __init__(self, manifest: Manifest, *, fit_screen: bool) -> None:
        self._manifest = manifest
        self._fit_screen = fit_screen

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        stages = self._manifest["stages"]
        lines = max(console.height - 9, 4) if self._fit_screen else len(stages) * 2 + len(self._manifest["trials"])
        services = list(map(_service_line, self._manifest.get("services", ())))
        lines += 0 if self._fit_screen else 2 * len(services)
        activity = _shortened([*services, *_activity(stages)], max(lines // 2, lines - len(self._manifest["trials"])))
        yield _clipped(self._headline())
        if search := self._manifest.get("search"):
            lines -= 1
            progress = Text(f"{search['method']} search: {search['used']:,} of {search['budget']:,} settings")
            yield _clipped(progress.append(", stopped early" if search["failure"] else "", STYLES["failed"]))
        yield from self._grid(options.max_width, max(lines - len(activity), 1))
        if sweep_stages := [stage for stage in stages if stage["scope"] == "sweep"]:
            cells = (Text.assemble(f"{stage['stage']} ", _cell(stage)) for stage in sweep_stages)
            yield _clipped(Text("then: ") + Text(", ").join(cells))
        yield from map(_clipped if self._fit_screen else Text.copy, activity)

    def _headline(self) -> Text:
        manifest = self._manifest
        counts = Counter(stage["state"] for stage in manifest["stages"])
        headline = Text.assemble((manifest["sweep"], "bold"), " ", (manifest["status"], STYLES[manifest["status"]]))
        if manifest["status"] != "interrupted":
            headline.append(f" {duration((manifest['finished_at'] or time.time()) - manifest['segment_started_at'])}")
        states = ", ".join(f"{counts[state]} {state}" for state in _MARK_AND_STYLE if counts[state])
        return headline.append(f" | {counted(len(manifest['trials']), 'trial')} | stages: {states}")

    def _grid(self, width: int, rows: int) -> Iterator[RenderableType]:
        by_trial = stages_by_trial(self._manifest["stages"])
        names = list(dict.fromkeys(name for stages in by_trial.values() for name in stages))
        trials = self._manifest["trials"]
        shown = trials if len(trials) <= rows else sorted(trials, key=lambda t: _ATTENTION.index(t["state"]))[:rows]
        cells = [[_cell(by_trial[trial["id"]].get(name)) for name in names] for trial in shown]
        longest_id = max(len(name) for name in ["trial", *(trial["id"] for trial in shown)])
        needed = sum(2 + max(len(name), *(len(row[n]) for row in cells)) for n, name in enumerate(names))
        compact = needed + min(longest_id, _NARROWEST_ID) > width
        id_width = min(longest_id, max(width - (len(names) + 20 if compact else needed), 8))
        table = Table("trial", *(["stages", "now"] if compact else names), box=None, pad_edge=False)
        for trial, row in zip(shown, cells, strict=True):
            label = _elided(trial["id"], id_width)
            table.add_row(label, *(_marks(by_trial[trial["id"]], names) if compact else row))
        yield table
        if len(shown) < len(trials):
            ids = {trial["id"] for trial in shown}
            rest = Counter(trial["state"] for trial in trials if trial["id"] not in ids)
            yield Text("and more trials: " + ", ".join(f"{count} {state}" for state, count in rest.items()), "dim")
        if compact:
            yield Text("stages: " + " ".join(names), "dim")
            yield _clipped(Text("  ".join(f"{mark} {state}" for state, (mark, _) in _MARK_AND_STYLE.items()), "dim"))


def _cell(stage: StageRow | None) -> Text:
    if stage is None:
        return Text("")
    state, elapsed = stage["state"], duration(stage["elapsed_seconds"])
    if state == "ok":
        return Text("reused" if stage["reused"] else f"ok {elapsed}", STYLES[state])
    return Text(f"run {elapsed}" if state == "running" else "." if state == "pending" else state, STYLES[state])


def _marks(stages: dict[str, StageRow], names: list[str]) -> tuple[Text, Text]:
    states = [stages[name]["state"] if name in stages else None for name in names]
    marks = Text.assemble(*(_MARK_AND_STYLE[state] if state else " " for state in states))
    now = next((s for state in ("failed", "running", "queued") for s in stages.values() if s["state"] == state), None)
    return marks, _clipped(Text(now["stage"], STYLES[now["state"]])) if now else Text("")


def _activity(stages: list[StageRow]) -> Iterator[Text]:
    for stage in stages:
        if stage["state"] == "running":
            yield Text.assemble((stage["stage"], STYLES["running"]), f" {_doing(stage)}", (_whose(stage), "dim"))
    waiting: dict[str, list[StageRow]] = {}
    for stage in sorted((s for s in stages if s["state"] == "queued"), key=lambda s: s["runs_ahead"] or 0):
        waiting.setdefault(stage["queue_reason"] or "is about to start", []).append(stage)
    for reason, (first, *others) in waiting.items():
        more = f" (and {len(others)} more)" if others else ""
        yield Text.assemble((first["stage"], STYLES["queued"]), f": {printable(reason)}{more}", (_whose(first), "dim"))


def _service_line(service: ServiceRow) -> Text:
    state = service["state"]
    words = f"{'stopped' if state == 'ok' else state} {duration(service['elapsed_seconds'])}"
    if state == "running":
        words = f"{'at ' + service['address'] if service['address'] else 'starting'}, {_doing(service)}"
    return Text.assemble((f"service {service['stage']}", STYLES[state]), f" {words}", (_whose(service), "dim"))


def _doing(stage: StageRow) -> str:
    parts = [duration(stage["elapsed_seconds"]), stage["queue_reason"]]
    if progress := stage["progress"]:
        parts.append(f"step {progress['step']}" + (f"/{progress['total_steps']}" if progress["total_steps"] else ""))
        if progress["seconds_left"] is not None:
            parts.append(f"{duration(progress['seconds_left'])} left")
        if name := next((name for name in HEADLINE_METRICS if name in progress["metrics"]), None):
            parts.append(f"{name.partition('/')[0]} {short_number(progress['metrics'][name])}")
    if stage["host"]:
        others = f" and {counted(len(nodes) - 1, 'more node')}" if (nodes := stage.get("parts")) else ""
        parts.append(f"on {stage['host']}" + (f" GPU {','.join(stage['gpus'])}" if stage["gpus"] else "") + others)
    return printable(", ".join(filter(None, parts)))


def _whose(stage: StageRow) -> str:
    return stage_name(stage).removeprefix(stage["stage"])


def _shortened(lines: list[Text], most: int) -> list[Text]:
    """Keeps the last line, which says why stages wait."""
    if len(lines) <= max(most, 3):
        return lines
    kept = max(most - 2, 1)
    return [*lines[:kept], Text(f"and {len(lines) - kept - 1} more", "dim"), lines[-1]]


def _clipped(text: Text) -> Text:
    text.no_wrap, text.overflow = True, "ellipsis"
    return text


def _elided(name: str, width: int) -> Text:
    """Ids differ at both ends: the model comes first and the last axis last."""
    head = (width - 1) // 2
    return Text(name if len(name) <= width else f"{name[:head]}…{name[head + 1 - width :]}", no_wrap=True)
