"""A run's metrics, in a row for each step."""

from orchestrator.report.blocks import Block, Cell, Fact, Note
from orchestrator.report.curves import EVALUATION, Line, series_of
from orchestrator.report.formats.lenient import as_objects, as_text, table_of
from orchestrator.report.source import Source
from orchestrator.report.words import finite, number, several
from orchestrator.store.documents import Json


def step_metrics_source(document: Json, title: str) -> Source:
    """A file that holds several runs has a curve for each `run_id`."""
    by_run: dict[str, list[Json]] = {}
    for row in as_objects(document["metrics"]):
        by_run.setdefault(as_text(row.get("run_id")), []).append(row)
    names = [f"{title}/{run}" if len(by_run) > 1 else title for run in by_run]
    lines = [Line(name, [name], "", series_of(rows)) for name, rows in zip(names, by_run.values(), strict=True)]
    rows, facts = [], []
    for line in lines:
        for metric in filter(EVALUATION.match, line.series):
            measured = [(value, step) for step, value in zip(*line.series[metric], strict=True) if value is not None]
            ends = measured[0], measured[-1], max(measured, key=lambda pair: pair[0])
            cells = [Cell(number(value), value, "score", f"at step {step:g}") for value, step in ends]
            rows.append([Cell(line.name if lines[1:] else ""), Cell(metric, style="name"), *cells])
            facts.append(Fact(metric, f"{cells[0].text} → {cells[1].text}", f"steps {ends[0][1]:g} to {ends[1][1]:g}"))
    steps = [step for row in as_objects(document["metrics"]) if (step := finite(row.get("step"))) is not None]
    facts[1:] = [
        Fact("last step", f"{max(steps):,.10g}"),
        Fact("metrics", number(len({metric for line in lines for metric in line.series})), "with a value"),
    ]
    sections: dict[str, list[Block]] = {
        "Evaluations": table_of(["run", "evaluation", "first", "last", "highest"], rows)
    }
    about = ["step metrics", *(f"run {run}" for run in by_run if run and len(by_run) == 1)]
    skipped = len(document["metrics"]) - len(steps)
    notes = [Note(f"Left out: {several(skipped, 'row')} with broken JSON or no step.", "warn")] if skipped else []
    return Source(title, about, facts=facts, notes=notes, sections=sections, lines=lines, runs=names)
