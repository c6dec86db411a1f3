"""What all of a page's sweeps share: the ranked table, and the metric against each axis and the model's size."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from orchestrator.formatting import (
    INCOMPLETE_WORDS,
    dollars,
    elapsed,
    finite,
    lead_words,
    missing_words,
    names_in_short,
    number,
    setting,
)
from orchestrator.records import Json
from orchestrator.report.blocks import Block, Cell, ChartData, Charts, Note, Table, gate_fact, number_cell, tone
from orchestrator.report.evaluations import Score, caveat_of, score_cells
from orchestrator.report.model_size import parameter_count
from orchestrator.report.sweep import Sweep
from orchestrator.store.lead import lead_of
from orchestrator.store.ranking import Leaderboard, Row, leaderboards

_MOST_CHARTS = 24
_LEAST_TICK_GAP = 0.1
_MOST_NAMED_TICKS = 20
_LONGEST_TICK = 18


@dataclass
class ScoredTrial:
    run: str
    params: Json
    value: float
    interval: tuple[float, float] | None
    parameters: float | None


def ranking_sections(sweeps: list[Sweep]) -> dict[str, list[Block]]:
    by_name = {sweep.title: sweep for sweep in sweeps}
    sections: dict[str, list[Block]] = {"Ranking": [], "Axes": []}
    for board in leaderboards({**sweep.manifest, "sweep": sweep.title} for sweep in sweeps):
        sections["Ranking"] += _ranking(board, by_name)
        if charts := axis_charts(board.metric or "", _scored_trials(board, by_name))[:_MOST_CHARTS]:
            sections["Axes"].append(Charts("axes", charts))
            if any(chart["means"] for chart in charts):
                sections["Axes"].append(Note("A dash is the mean of the trials with that value."))
    return sections


def _ranking(board: Leaderboard, sweeps: Mapping[str, Sweep]) -> list[Block]:
    scores = [_score(row, sweeps[row.sweep]) for row in board.rows]
    rows, caveats, all_ok = [], [], all(row.state == "ok" and not _mark(row) for row in board.rows)
    for row, score in zip(board.rows, score_cells(scores), strict=True):
        sweep = sweeps[row.sweep]
        caveat = caveat_of(sweep.result(row.trials[0]), sweep.metric_key) if score.text else ""
        caveats += [f"* {sweep.run(row.trials[0])}: {caveat}"] if caveat else []
        gates = [gate_fact(name, row.gates[name]) for name in board.gates]
        rows.append(
            [
                number_cell(row.place),
                Cell(_name(row, sweep, board), style="name", runs=[sweep.run(trial) for trial in row.trials]),
                score._replace(text=f"{score.text}*") if caveat else score,
                Cell("") if all_ok else _state(row, sweep),
                *(Cell(gate.value if gate.tone else "–", style=gate.tone or "dim") for gate in gates),  # noqa: RUF001
                *(_value(row, name) for name in board.differing),
                number_cell(row.spending.seconds, elapsed(row.spending.seconds)),
                number_cell(row.spending.gpu_hours or None),
                number_cell(row.spending.cost_usd, dollars(row.spending.cost_usd)),
                *([number_cell(row.launch)] if board.spans_launches else []),
            ]
        )
    # A zero-width space lets a narrow screen break the heading after the stage.
    metric = f"{board.metric} ({board.goal})".replace(".", ".\u200b", 1)
    columns = ["#", "trial", metric, "state", *board.gates, *board.differing, "time", "GPU hours", "cost"]
    columns += ["launch"] * board.spans_launches
    notes = [_explanation(board, scores), *caveats[:3]]
    return [*_leads([sweeps[name] for name in board.sweeps]), Table(columns, rows), *map(Note, notes)]


def _leads(sweeps: list[Sweep]) -> list[Note]:
    """Each sweep's winner is compared with its own trials."""
    notes = []
    for sweep in sweeps:
        if lead := sweep.manifest.get("lead") or lead_of(sweep.manifest):
            whose = f"In {sweep.title}: " if sweeps[1:] else ""
            notes.append(Note(whose + " ".join(lead_words(lead)), "warn" * (lead["rivals"][0]["verdict"] == "close")))
    return notes


def _explanation(board: Leaderboard, scores: list[Score | None]) -> str:
    words = []
    if not board.metric:
        words.append("The trials are not ranked, because the sweep sets no sweep.metric.")
    elif not any(scores):
        words.append(f"No trial has a number for {board.metric}.")
    elif board.averaged:
        words.append(f"Means over {', '.join(board.averaged)}, ± their standard deviation.")
    elif any(score and score.interval for score in scores):
        words.append("Intervals are as the stage reported them: 95% for the built-in stages.")
    if any(map(_mark, board.rows)):
        words.append(INCOMPLETE_WORDS)
    return " ".join([*words, "Time counts shared stages in full."])


def _name(row: Row, sweep: Sweep, board: Leaderboard) -> str:
    if not row.trials[1:]:
        return sweep.run(row.trials[0])
    values = ", ".join(f"{name}={setting(row.values[name])}" for name in board.differing if name in row.values)
    return sweep.run(values or names_in_short(row.trials))


def _score(row: Row, sweep: Sweep) -> Score | None:
    if (value := finite(row.metric)) is None:
        return None
    if not sweep.manifest.get("average_over"):
        return sweep.score(row.trials[0])
    if (spread := finite(row.spread)) is None:
        return Score(value, trials=row.n)
    return Score(value, (value - spread, value + spread), row.n)


def _mark(row: Row) -> str:
    return missing_words(row.missing, row.size) if row.rank else ""


def _state(row: Row, sweep: Sweep) -> Cell:
    if mark := _mark(row):
        return Cell(f"{row.state}; {mark}", style="warn")
    step = number(sweep.pruned_at.get(row.trials[0])) if row.state == "pruned" and not row.trials[1:] else ""
    words = f"pruned at step {step}" if step else row.state
    return Cell(words, style=tone(words) or "dim")


def _value(row: Row, name: str) -> Cell:
    if (value := row.values.get(name)) is None:
        return Cell("null" if name in row.values else "", style="dim")
    return Cell(setting(value), style="text") if finite(value) is None else number_cell(value, setting(value))


def _scored_trials(board: Leaderboard, sweeps: Mapping[str, Sweep]) -> list[ScoredTrial]:
    scored = []
    for sweep in map(sweeps.__getitem__, board.sweeps):
        for trial in sweep.manifest["trials"]:
            if trial["state"] == "ok" and (score := sweep.score(trial["id"])):
                size = parameter_count(sweep.stages[trial["id"]])
                params = {**({"sweep": sweep.title} if board.sweeps[1:] else {}), **trial["params"]}
                scored.append(ScoredTrial(sweep.run(trial["id"]), params, score.value, score.interval, size))
    return scored


def axis_charts(metric: str, trials: list[ScoredTrial]) -> list[ChartData]:
    charts = []
    for axis in dict.fromkeys(name for trial in trials for name in trial.params):
        own = [(trial, trial.params[axis]) for trial in trials if axis in trial.params]
        if any(value != own[0][1] for _, value in own):
            charts.append(_chart(axis, metric, own, [setting(value) for _, value in own]))
    sized = [(trial, trial.parameters) for trial in trials if trial.parameters]
    if len({size for _, size in sized}) > 1:
        charts.append(_chart("model size (parameters)", metric, sized, [_short_count(size) for _, size in sized]))
    return charts


def is_logarithmic(values: list[float]) -> bool:
    """Whether the values lie more evenly on a logarithmic scale."""
    low, high = min(values), max(values)
    if low <= 0 or high < 8 * low:
        return False
    return median(values) < (math.sqrt(low) * math.sqrt(high) + (low + high) / 2) / 2


def _are_apart(places: list[float]) -> bool:
    """Whether each has room for a label."""
    return all(b - a >= _LEAST_TICK_GAP * (places[-1] - places[0]) for a, b in pairwise(places))


def _chart(title: str, metric: str, own: list[tuple[ScoredTrial, Any]], labels: list[str]) -> ChartData:
    numeric = all(finite(value) is not None for _, value in own)
    places: dict[str, int] = {}
    xs = [value if numeric else places.setdefault(repr(value), len(places)) for _, value in own]
    by_x: dict[float, list[float]] = defaultdict(list)
    for x, (trial, _) in zip(xs, own, strict=True):
        by_x[x].append(trial.value)
    log = numeric and is_logarithmic(list(by_x))
    labelled = _are_apart(sorted(map(math.log, by_x) if log else by_x)) if numeric else len(by_x) <= _MOST_NAMED_TICKS
    names = labels if numeric else _differing(labels)
    return {
        "title": title,
        "metric": metric,
        "log": log,
        "ticks": sorted(dict(zip(xs, names, strict=True)).items()) if labelled else [],
        "means": [(x, fmean(values)) for x, values in by_x.items() if len(by_x) <= _MOST_NAMED_TICKS and values[1:]],
        "points": [
            {"run": trial.run, "x": x, "value": label, "y": trial.value, "interval": trial.interval}
            for x, label, (trial, _) in zip(xs, labels, own, strict=True)
        ],
    }


def _differing(labels: list[str]) -> list[str]:
    """Long labels, without the words with which all of them start and end."""
    words = [re.findall(r"[^/_ -]+[/_ -]*|[/_ -]+", label) for label in labels]
    if max(map(len, labels)) <= _LONGEST_TICK or len(set(labels)) < 2:
        return labels
    spare = min(map(len, words)) - 1
    start = next((n for n in range(spare) if len({own[n] for own in words}) > 1), max(spare, 0))
    end = next((n for n in range(spare - start) if len({own[-1 - n] for own in words}) > 1), max(spare - start, 0))
    return ["…" * bool(start) + "".join(own[start : len(own) - end]) + "…" * bool(end) for own in words]


def _short_count(count: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if count >= pair[0]), (1, ""))
    return f"{count / size:.3g}{suffix}"
