"""A reader for each format of other runs' files. Any key may be missing, or hold a value of another kind."""

import contextlib
import math
import shlex
from collections.abc import Iterator
from datetime import datetime
from pathlib import PurePosixPath

from orchestrator.formatting import counted, date, dollars, elapsed, finite, number, text
from orchestrator.records import Json
from orchestrator.report.attempts import Span, outcome_of, time_cells, timeline
from orchestrator.report.blocks import (
    Block,
    Cell,
    Fact,
    Failure,
    Fold,
    Line,
    Note,
    Pairs,
    Source,
    Table,
    gate_fact,
    number_cell,
)
from orchestrator.report.curves import EVALUATION
from orchestrator.report.series import flattened, series_by_run, series_of
from orchestrator.store.gates import BUILT_IN_GATES
from orchestrator.store.history import REUSE


class NoStepsError(Exception):
    """No row of step metrics has a step."""


def table_of(columns: list[str], rows: list[list[Cell]]) -> list[Block]:
    return [Table(columns, rows)] if rows else []


def pairs_of(settings: object) -> list[Block]:
    pairs = [(name, text(value)) for name, value in flattened(as_object(settings)) if value is not None]
    return [Pairs(pairs)] if pairs else []


def folded(title: str, blocks: list[Block], *, open: bool = False) -> list[Block]:
    return [Fold(title, blocks, open)] if blocks else []


def known(facts: list[Fact]) -> list[Fact]:
    return [fact for fact in facts if fact.value]


def as_number(value: object) -> float | None:
    """The value if it is a finite number, even one in quotes."""
    try:
        return finite(float(value) if isinstance(value, str) else value)
    except ValueError:
        return None


def as_text(value: object) -> str:
    return "" if value is None else text(value)


def as_texts(value: object) -> list[str]:
    return [text(item) for item in value] if isinstance(value, list) else []


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def step_metrics_source(document: Json, title: str) -> Source:
    """A run's metrics, in a row for each step. A file that holds several runs has a curve for each `run_id`."""
    last_step, skipped = -math.inf, 0

    def with_runs() -> Iterator[tuple[str, Json]]:
        """The rows may come straight from a file, so they are gone through once."""
        nonlocal last_step, skipped
        for row in map(as_object, document["metrics"]):
            if (step := finite(row.get("step"))) is None:
                skipped += 1
            else:
                last_step = max(last_step, step)
                yield as_text(row.get("run_id")), row

    if not (by_run := series_by_run(with_runs())):
        raise NoStepsError
    names = [f"{title}/{run}" if len(by_run) > 1 else title for run in by_run]
    lines = [Line(name, [name], "", series) for name, series in zip(names, by_run.values(), strict=True)]
    rows, facts = [], []
    for line in lines:
        for metric in filter(EVALUATION.match, line.series):
            measured = [(value, step) for step, value in zip(*line.series[metric], strict=True) if value is not None]
            ends = measured[0], measured[-1], max(measured, key=lambda pair: pair[0])
            cells = [Cell(number(value), value, "score", f"at step {step:g}") for value, step in ends]
            rows.append([Cell(line.name if lines[1:] else ""), Cell(metric, style="name"), *cells])
            facts.append(Fact(metric, f"{cells[0].text} → {cells[1].text}", f"steps {ends[0][1]:g} to {ends[1][1]:g}"))
    facts[1:] = [
        Fact("last step", f"{last_step:,.10g}"),
        Fact("metrics", number(len({metric for line in lines for metric in line.series})), "with a value"),
    ]
    sections = {"Evaluations": table_of(["run", "evaluation", "first", "last", "highest"], rows)}
    about = ["step metrics", *(f"run {run}" for run in by_run if run and len(by_run) == 1)]
    notes = [Note(f"Left out: {counted(skipped, 'row')} with broken JSON or no step.", "warn")] if skipped else []
    return Source(title, about, facts=facts, notes=notes, sections=sections, lines=lines, runs=names)


def run_record_source(document: Json, title: str) -> Source:
    """The settings and status of an RL run."""
    run = document["run"]
    seconds = None
    with contextlib.suppress(KeyError, TypeError, ValueError):
        taken = datetime.fromisoformat(run["completed_at"]) - datetime.fromisoformat(run["started_at"])
        seconds = taken.total_seconds()
    facts = [Fact(name, as_text(run.get(name))) for name in ("base_model", "max_steps", "batch_size", "learning_rate")]
    uses = [("training", run), ("evaluation", as_object(run.get("eval_config")))]
    environments = [
        [Cell(use), *(Cell(as_text(environment.get(key)), style="text") for key in ("name", "id", "version", "args"))]
        for use, owner in uses
        for environment in as_objects(owner.get("environments"))
    ]
    rest = {name: value for name, value in run.items() if name not in ("environments", "run_config")}
    rest["eval_config"] = {name: value for name, value in uses[1][1].items() if name != "environments"}
    message, advice = as_text(run.get("error_message")), as_text(run.get("failure_analysis"))
    sections: dict[str, list[Block]] = {
        "Failures": [Failure("run", "failed", "bad", "", message, advice)] if message or advice else [],
        "Run": [
            *table_of(["environment for", "name", "id", "version", "arguments"], environments),
            *pairs_of(rest),
            *folded("run_config", pairs_of(run.get("run_config"))),
        ],
    }
    notes = [Note(as_text(run[name]), "warn") for name in ("notice", "queue_reason") if run.get(name)]
    about = ["run record", as_text(run.get("name"))]
    facts = known([*facts, Fact("time", elapsed(seconds))])
    return Source(title, about, as_text(run.get("status")), facts, notes, sections)


def pipeline_log_source(document: Json, title: str) -> Source:
    """The commands of a pipeline that ran them one after another."""
    commands = as_objects(document["commands"])
    whole = sum(as_number(command.get("elapsed_seconds")) or 0 for command in commands)
    rows, spans, failures = [], list[Span](), list[Block]()
    for place, command in enumerate(commands, 1):
        args = as_texts(words) if isinstance(words := command.get("args", []), list) else [text(words)]
        code, seconds = as_number(command.get("returncode")), as_number(command.get("elapsed_seconds"))
        name, line, outcome = _command_name(args), shlex.join(args), outcome_of(args, code)
        ending = outcome if outcome != "failed" else "unknown exit code" if code is None else f"exit code {code:g}"
        state = Cell(ending, style="bad" if outcome == "failed" else "dim")
        times = time_cells(seconds, whole)
        rows.append([number_cell(place), Cell(name, style="name"), state, *times, Cell(line, style="code")])
        spans.append(Span(name, "commands", spans[-1].start + spans[-1].seconds if spans else 0, seconds, outcome))
        failures += [Failure(name, ending, "bad", message=line)] if outcome == "failed" else []
    gates = [gate_fact(name, document[name]) for name in BUILT_IN_GATES if isinstance(document.get(name), bool)]
    start, end = as_number(document.get("started_at")), as_number(document.get("finished_at"))
    completed = as_texts(document.get("completed_run_ids"))
    facts = [
        Fact("completed runs", str(len(completed)), ", ".join(completed[:3])),
        *gates,
        Fact("commands", number(len(commands)), f"{len(failures)} failed" if failures else ""),
        Fact("time", elapsed(end - start if start and end else whole)),
    ]
    status = as_text(document.get("status"))
    failed = [gate.label for gate in gates if gate.tone == "bad" and status == "ok"]
    notes = [Note(f"The status is ok, although the gate {name} failed.", "bad") for name in failed]
    labels = [
        f"{name} {as_text(document[name])}" for name in ("training_mode", "artifact_repo_id") if document.get(name)
    ]
    about = ["pipeline log", *as_texts(document.get("model_sweep")), *labels, date(start)]
    end_to_end = Note("The log has no start times, so the commands are laid end to end.")
    sections = {
        "Failures": failures,
        "Timeline": [*timeline(spans, []), end_to_end] if spans else [],
        "Commands": table_of(["#", "command", "ending", "time", "share", "command line"], rows),
    }
    return Source(title, about, status, facts, notes, sections)


def _command_name(args: list[str]) -> str:
    if args[:1] == [REUSE]:
        return " ".join(args[1:2]) or REUSE
    words = (PurePosixPath(word).name for word in args if not word.startswith("-"))
    return next((word for word in words if not word.startswith("python")), "command")[:80]


def catalog_source(document: Json, title: str) -> Source:
    experiments, references = as_objects(document["experiments"]), as_texts(document.get("reference_experiments"))
    names, pinned = [as_text(each.get("experiment_id")) for each in experiments], set(references)
    rows = [
        [
            Cell(name, style="name"),
            Cell("reference" if name in pinned else "", style="good"),
            Cell(as_text(each.get("kind"))),
            number_cell(each.get("segments")),
            Cell(as_text(each.get("path")), style="code dim"),
        ]
        for name, each in zip(names, experiments, strict=True)
    ]
    segments = [finite(each.get("segments")) or 0 for each in experiments]
    facts = [
        Fact("experiments", number(len(experiments))),
        Fact("segments", number(sum(segments))),
        Fact("resumed", number(sum(count > 1 for count in segments)), "more than one segment"),
        Fact("references", number(len(references))),
    ]
    listed = {"reference_experiments": ", ".join(references) or None, "archive_bundle": document.get("archive_bundle")}
    blocks = [*table_of(["experiment", "pinned", "kind", "segments", "path"], rows), *pairs_of(listed)]
    updated = as_text(document.get("updated_at"))
    return Source(title, ["catalog", updated and f"updated {updated}"], facts=facts, sections={"Experiments": blocks})


def epoch_report_source(document: Json, title: str) -> Source:
    """An RL run's metrics by epoch and, for a router, what each model was paid."""
    epochs, api = as_objects(document["epochs"]), as_object(document.get("api"))
    last, total = epochs[-1] if epochs else {}, as_object(api.get("_total"))
    accuracy = number(last.get("accuracy"))
    facts = [
        Fact("accuracy", accuracy and f"{accuracy}%", "in the last epoch"),
        Fact("mean reward", number(last.get("avg_reward")), "in the last epoch"),
        Fact("API cost", dollars(total.get("cost_usd"))),
        Fact("API calls", number(total.get("calls"))),
        Fact("peak GPU memory", f"{as_text(document['peak_vram_gb'])} GB" if document.get("peak_vram_gb") else ""),
    ]
    metrics = ("epoch", "avg_reward", "avg_loss", "accuracy")
    by_epoch = []
    for epoch in epochs:
        usage = as_object(as_object(epoch.get("api")).get("_total"))
        by_epoch.append([*(number_cell(epoch.get(name)) for name in metrics), *_spent(usage)])
    usages = {tag: as_object(usage) for tag, usage in api.items() if tag != "_total"}
    models = [
        [Cell(tag), Cell(as_text(usage.get("model"))), Cell(as_text(usage.get("provider"))), *_spent(usage)]
        for tag, usage in usages.items()
    ]
    spent = ["calls", "tokens in", "tokens out", "cost"]
    blocks = [
        *table_of(["epoch", "mean reward", "mean loss", "accuracy (%)", *spent], by_epoch),
        *table_of(["tag", "model", "provider", *spent], models),
        *folded("Reward terms", pairs_of(document.get("rewards")), open=True),
        *folded("Settings", pairs_of(document.get("config")), open=True),
    ]
    # One epoch is a row of the table, and no curve.
    rows = [{name: epoch.get(name) for name in metrics} for epoch in epochs if epochs[1:]]
    lines = [Line(title, [title], "", series_of(rows, "epoch"), "epoch")]
    notes = [Note(as_text(document["stop_reason"]), "warn")] if document.get("stop_reason") else []
    about = ["router report" if models else "RL report", as_text(document.get("version")), as_text(document.get("gpu"))]
    status = "stopped early" if document.get("stopped_early") is True else ""
    sections = {"Router" if models else "Epochs": blocks}
    return Source(title, about, status, known(facts), notes, sections, lines, runs=[title] if rows else [])


def _spent(usage: Json) -> list[Cell]:
    cost = usage.get("cost_usd")
    return [*(number_cell(usage.get(key)) for key in ("calls", "in_tok", "out_tok")), number_cell(cost, dollars(cost))]
