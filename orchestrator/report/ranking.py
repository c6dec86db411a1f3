"""What all of a page's sweeps share: the ranked table, and what the axes did to the metric."""

from collections.abc import Mapping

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
from orchestrator.report.axes import ScoredTrial, axis_charts
from orchestrator.report.blocks import Block, Cell, Charts, Note, Table, gate_fact, number_cell, tone
from orchestrator.report.effect_words import effect_blocks
from orchestrator.report.evaluations import Score, caveat_of, score_cells
from orchestrator.report.model_size import parameter_count
from orchestrator.report.parallel import parallel_blocks
from orchestrator.report.sweep import Sweep
from orchestrator.store.lead import lead_of
from orchestrator.store.leaderboard import Leaderboard, Row, leaderboards

_MOST_CHARTS = 24


def ranking_sections(sweeps: list[Sweep]) -> dict[str, list[Block]]:
    by_name = {sweep.title: sweep for sweep in sweeps}
    sections: dict[str, list[Block]] = {"Ranking": [], "What mattered": [], "Axes": []}
    for board in leaderboards({**sweep.manifest, "sweep": sweep.title} for sweep in sweeps):
        sections["Ranking"] += _ranking(board, by_name)
        for name in board.sweeps:
            if blocks := effect_blocks(by_name[name]):
                sections["What mattered"] += [Note(f"In {name}:"), *blocks] if sweeps[1:] else blocks
        trials = _scored_trials(board, by_name)
        sections["What mattered"] += parallel_blocks(board.metric or "", board.goal == "max", trials)
        if charts := axis_charts(board.metric or "", trials)[:_MOST_CHARTS]:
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
