"""How attempts went: a timeline by worker, totals by stage, and what failed and why."""

import heapq
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Final, Literal

from orchestrator.formatting import counted, elapsed, names_in_short, text, time_unit
from orchestrator.records import CommandRow, Manifest, Reason, StageRow
from orchestrator.report.blocks import Block, Cell, ChartData, Charts, Failure, Fold, Note, Table, number_cell
from orchestrator.store.history import REUSE
from orchestrator.store.metrics import sentences_at, value_at

_MOST_ATTEMPTS = 1500
_MOST_OPEN = 8
_MOST_FOLDED = 200
_Failed = tuple[StageRow | CommandRow, Reason | None]
_REUSED: Final = "reused"
Outcome = Literal["ok", "running", "failed", "stopped", "reused"]


@dataclass
class Span:
    """An attempt, as a bar on the timeline."""

    stage: str
    worker: str
    start: float
    elapsed_seconds: float | None
    outcome: Outcome
    attempt: int = 1
    reason: Reason | None = None
    trials: list[str] = field(default_factory=list)
    error_message: str | None = None
    part: int = 0
    """Its rank, in an attempt on several nodes."""

    def __post_init__(self) -> None:
        self.seconds = self.elapsed_seconds or 0
        self.retry = self.outcome != _REUSED and self.attempt > 1


def outcome_of(args: list[str], returncode: float | None, reason: Reason | None = None) -> Outcome:
    if args[:1] == [REUSE]:
        return _REUSED
    if reason in ("cancelled", "pruned"):
        return "stopped"
    return "failed" if reason or returncode != 0 else "ok"


def _outcome_of_row(row: CommandRow) -> Outcome:
    """A service that was stopped because no stage needed it has done well, whatever it exits with."""
    return outcome_of(row["args"], 0 if row.get("service") else row["returncode"], row["reason"])


def sweep_timeline(manifest: Manifest) -> list[Block]:
    segments: dict[int, list[Span]] = defaultdict(list)
    for row in manifest["commands"]:
        span = _span(row, row["started_at"], _outcome_of_row(row), row["reason"])
        segments[row["segment"]].append(replace(span, part=row.get("part") or 0))
    for stage in (*manifest["stages"], *manifest.get("services", ())):
        if stage["state"] == "running" and stage["started_at"]:
            segments[manifest["segment"]].append(_span(stage, stage["started_at"], "running"))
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


def timeline(spans: list[Span], launches: list[float]) -> list[Block]:
    end = max(span.start + span.seconds for span in spans) or 1
    size, unit = time_unit(end)
    lanes = _lanes(spans)
    order = sorted(set(lanes), key=lambda lane: (lane[0] == _REUSED, len(lane[0]), lane))
    crowded = {worker for worker, slot in order if slot}
    numbers = {lane: number for number, lane in enumerate(order)}
    drawn = sorted(zip(spans, lanes, strict=True), key=lambda pair: _plainness(pair[0]))[:_MOST_ATTEMPTS]
    chart: ChartData = {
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


def _span(row: CommandRow | StageRow, start: float, outcome: Outcome, reason: Reason | None = None) -> Span:
    gpus = f" GPU {','.join(row['gpus'])}" if row["gpus"] else ""
    worker = _REUSED if outcome == _REUSED else f"{row['host'] or 'unknown worker'}{gpus}"
    seconds, attempt = row["elapsed_seconds"], row["attempt"] or 1
    return Span(row["stage"], worker, start, seconds, outcome, attempt, reason, row["run_ids"], row["error_message"])


def _description(span: Span) -> list[str]:
    ending = [span.reason or span.outcome, f"attempt {span.attempt}" if span.retry else ""]
    ending += [elapsed(span.elapsed_seconds) or "time unknown", span.worker] if span.outcome != _REUSED else []
    return [span.stage, names_in_short(span.trials), ", ".join(filter(None, ending)), span.error_message or ""]


def _plainness(span: Span) -> tuple[bool, float]:
    return span.outcome != "failed" and not span.retry, -span.seconds


def _lanes(spans: list[Span]) -> list[tuple[str, int]]:
    """Each span's worker and slot. A worker has as many slots as it ran attempts at once."""
    lanes: list[tuple[str, int]] = [(_REUSED, 0)] * len(spans)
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
        outcomes, seconds = [span.outcome for span in own if not span.part], sum(span.seconds for span in own)
        reused = outcomes.count(_REUSED)
        counts = [len(outcomes) - reused, outcomes.count("failed"), outcomes.count("stopped"), reused]
        rows.append([Cell(stage), *(number_cell(count or None) for count in counts), *time_cells(seconds, whole)])
    rows.sort(key=lambda row: -(row[-2].order or 0))
    return Table(["stage", "attempts", "failed", "stopped", "reused", "time", "share"], rows)


def time_cells(seconds: float | None, whole: float) -> list[Cell]:
    if seconds is None:
        return [Cell(""), Cell("")]
    return [number_cell(seconds, elapsed(seconds)), number_cell(seconds, f"{seconds / (whole or 1):.1%}")]


def failure_blocks(manifest: Manifest, gates: list[str]) -> list[Block]:
    """A log is named and never quoted: it may hold secrets, and a report gets passed around."""
    attempts = [row for row in manifest["commands"] if _outcome_of_row(row) == "failed"]
    reasons = {row["log"]: row["reason"] for row in attempts}
    failed = [(stage, reasons.get(stage["log"])) for stage in manifest["stages"] if stage["state"] == "failed"]
    last_logs = {stage["log"] for stage, _ in failed}
    last_logs |= {part["log"] for stage, _ in failed for part in stage.get("parts") or ()}
    earlier = [(row, row["reason"]) for row in attempts if row["log"] not in last_logs and not row.get("part")]
    current = [*_grouped(failed, manifest["root"], "bad"), *_failed_gates(manifest, gates)]
    blocks: list[Block] = [*current[:_MOST_OPEN]]
    if rest := current[_MOST_OPEN:]:
        blocks.append(_folded("more", f"{len(rest):,} more", rest))
    if earlier:
        title = f"{counted(len(earlier), 'earlier attempt')} failed"
        blocks.append(_folded("earlier", title, _grouped(earlier, manifest["root"], "warn"), open=not current))
    return blocks


def _folded(key: str, title: str, failures: list[Failure], *, open: bool = False) -> Fold:
    more = [Note(f"{len(failures) - _MOST_FOLDED:,} more are in status.json.")] if failures[_MOST_FOLDED:] else []
    return Fold(title, [*failures[:_MOST_FOLDED], *more], open and len(failures) <= _MOST_OPEN, key)


def _grouped(rows: Sequence[_Failed], root: str, tone: str) -> list[Failure]:
    """One entry for all that failed alike, the commonest first."""
    groups: dict[tuple[str, str | None], list[_Failed]] = defaultdict(list)
    for row, reason in rows:
        groups[row["stage"], row["error_message"]].append((row, reason))
    failures = []
    for (stage, message), alike in sorted(groups.items(), key=lambda pair: -len(pair[1])):
        last, reason = alike[-1]
        trials = list(dict.fromkeys(trial for row, _ in alike for trial in row["run_ids"]))
        badge = (reason or "failed") + (f", {len(alike):,} times" if alike[1:] else "")
        details = [text(shlex.join(last["args"]), 4000)] if last["args"] else []
        details += [last["log"].removeprefix(f"{root}/")] if last["log"] else []
        failures.append(Failure(stage, badge, tone, names_in_short(trials), message, last["failure_analysis"], details))
    return failures


def _failed_gates(manifest: Manifest, gates: list[str]) -> list[Failure]:
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for stage in manifest["stages"]:
        verdicts = {name: value_at(stage["result"], name) for name in gates} if stage["result"] else {}
        if names := [name for name, held in verdicts.items() if held is not True and held is not None]:
            reasons = "\n".join(map(text, sentences_at(stage["result"], "failures")))
            groups[stage["stage"], ", ".join(names), reasons] += stage["run_ids"]
    return [
        Failure(f"{stage}: {names}", "gate", "bad", names_in_short(trials), reasons)
        for (stage, names, reasons), trials in groups.items()
    ]
