"""Where the time went: attempts by worker, and totals by stage."""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

from orchestrator.formatting import elapsed, names_in_short, time_unit
from orchestrator.records import Json
from orchestrator.report.blocks import Block, Cell, Charts, Fold, Note, Table, number_cell
from orchestrator.store.history import REUSE

_MOST_ATTEMPTS = 1500
_REUSED = "reused"


@dataclass
class Span:
    stage: str
    worker: str
    start: float
    seconds: float
    outcome: str
    """ok, running, failed, stopped or reused."""
    retry: bool
    row: Json
    """Of `commands`."""


def outcome_of(command: Json) -> str:
    if command["args"][:1] == [REUSE]:
        return _REUSED
    if command.get("reason") in ("cancelled", "pruned"):
        return "stopped"
    return "failed" if command.get("reason") or command.get("returncode") != 0 else "ok"


def sweep_timeline(manifest: Json) -> list[Block]:
    running = [
        {**stage, "segment": manifest["segment"]}
        for stage in manifest["stages"]
        if stage["state"] == "running" and stage["started_at"]
    ]
    segments: dict[int, list[Span]] = defaultdict(list)
    for row in (*manifest["commands"], *running):
        segments[row["segment"]].append(_span(row, row.get("state") or outcome_of(row)))
    spans, launches, end = [], [], 0.0
    for _, own in sorted(segments.items()):
        shift = end - min(span.start for span in own)
        for span in own:
            span.start += shift
        spans += own
        launches.append(end)
        end = max(span.start + span.seconds for span in own)
    note = Note("A dotted line is a new launch. The time between launches is left out.")
    if not spans:
        return []
    return [*timeline(spans, launches[1:]), *([note] if launches[1:] else []), Fold("Time by stage", [_totals(spans)])]


def commands_in_a_row(commands: list[Json], names: list[str]) -> list[Block]:
    """For a log that has durations and no times."""
    seconds = [command["elapsed_seconds"] or 0 for command in commands]
    spans = [
        Span(name, "commands", start, length, outcome_of(command), False, command)
        for command, name, start, length in zip(commands, names, accumulate(seconds, initial=0), seconds, strict=False)
    ]
    note = Note("The log has no start times, so the commands are laid end to end.")
    return [*timeline(spans, []), note] if spans else []


def timeline(spans: list[Span], launches: list[float]) -> list[Block]:
    end = max(span.start + span.seconds for span in spans) or 1
    size, unit = time_unit(end)
    lanes = _lanes(spans)
    order = sorted(set(lanes), key=lambda lane: (lane[0] == _REUSED, len(lane[0]), lane))
    crowded = {worker for worker, slot in order if slot}
    numbers = {lane: number for number, lane in enumerate(order)}
    drawn = sorted(zip(spans, lanes, strict=True), key=lambda pair: _plainness(pair[0]))[:_MOST_ATTEMPTS]
    chart = {
        "unit": {"s": "seconds", "min": "minutes", "h": "hours"}[unit],
        "end": end / size,
        "launches": [start / size for start in launches],
        "lanes": [f"{worker} #{slot + 1}" if worker in crowded else worker for worker, slot in order],
        "attempts": [
            {"stage": span.stage, "outcome": span.outcome, "retry": span.retry, "lines": _description(span)}
            | {"lane": numbers[lane], "start": round(span.start / size, 5), "length": round(span.seconds / size, 5)}
            for span, lane in sorted(drawn, key=lambda pair: pair[0].start)
        ],
    }
    note = Note(f"{len(drawn):,} of {len(spans):,} attempts are drawn: failures and retries first, then the longest.")
    return [Charts("timeline", [chart]), *([note] if len(drawn) < len(spans) else [])]


def _span(row: Json, outcome: str) -> Span:
    gpus = f" GPU {','.join(row['gpus'])}" if row["gpus"] else ""
    worker = _REUSED if outcome == _REUSED else f"{row['host'] or 'unknown worker'}{gpus}"
    retry = outcome != _REUSED and (row["attempt"] or 1) > 1
    return Span(row["stage"], worker, row["started_at"], row["elapsed_seconds"] or 0, outcome, retry, row)


def _description(span: Span) -> list[str]:
    row = span.row
    ending = [row.get("reason") or span.outcome, f"attempt {row['attempt']}" if span.retry else ""]
    ending += [elapsed(row["elapsed_seconds"]) or "time unknown", span.worker] if span.outcome != _REUSED else []
    trials = names_in_short(row.get("run_ids", []))
    return [span.stage, trials, ", ".join(filter(None, ending)), row.get("error_message") or ""]


def _plainness(span: Span) -> tuple[bool, float]:
    return span.outcome != "failed" and not span.retry, -span.seconds


def _lanes(spans: list[Span]) -> list[tuple[str, int]]:
    """Each span's worker and slot. A worker has as many slots as it ran attempts at once."""
    lanes = [(_REUSED, 0)] * len(spans)
    slots: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for index, span in sorted(enumerate(spans), key=lambda pair: pair[1].start):
        if span.outcome != _REUSED:
            ends = slots[span.worker]
            # Durations are stored to the millisecond.
            slot = heapq.heappop(ends)[1] if ends and ends[0][0] <= span.start + 0.002 else len(ends)
            heapq.heappush(ends, (span.start + span.seconds, slot))
            lanes[index] = (span.worker, slot)
    return lanes


def _totals(spans: list[Span]) -> Table:
    by_stage: dict[str, list[Span]] = defaultdict(list)
    for span in spans:
        by_stage[span.stage].append(span)
    whole, rows = sum(span.seconds for span in spans), []
    for stage, own in by_stage.items():
        outcomes, seconds = [span.outcome for span in own], sum(span.seconds for span in own)
        counts = [len(own) - outcomes.count(_REUSED), *map(outcomes.count, ("failed", "stopped", _REUSED))]
        rows.append([Cell(stage), *(number_cell(count or None) for count in counts), *time_cells(seconds, whole)])
    rows.sort(key=lambda row: -(row[-2].order or 0))
    return Table(["stage", "attempts", "failed", "stopped", "reused", "time", "share"], rows)


def time_cells(seconds: float | None, whole: float) -> list[Cell]:
    if seconds is None:
        return [Cell(""), Cell("")]
    return [number_cell(seconds, elapsed(seconds)), number_cell(seconds, f"{seconds / (whole or 1):.1%}")]
