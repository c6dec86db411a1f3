"""Other runs' files: step metrics, run records, pipeline logs, catalogs and router reports. Any key may be missing."""

import contextlib
import json
import shlex
from collections.abc import Callable
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.report.blocks import Block, Cell, Fact, Failure, Fold, Note, Pairs, Table
from orchestrator.report.curves import EVALUATION, Line, series_of
from orchestrator.report.source import Source
from orchestrator.report.timeline import commands_in_a_row, outcome_of, time_cells
from orchestrator.report.words import (
    date,
    dollars,
    elapsed,
    finite,
    flattened,
    gate_fact,
    number,
    number_cell,
    text,
)
from orchestrator.store.documents import Json, refuse_newer
from orchestrator.store.history import REUSE
from orchestrator.store.manifest import BUILT_IN_GATES

_FORMATS = (
    "step metrics (`metrics`, or JSON lines with a `step`), a run record (`run`), a pipeline log (`commands`), "
    "a catalog (`experiments`) or a router report (`epochs`)"
)


def read_file(path: Path) -> Json:
    """JSON lines, and a bare list of rows, are read as step metrics."""
    try:
        data = path.read_bytes()
        content = data.decode(json.detect_encoding(data), errors="replace")
        try:
            document = json.loads(content)
        except ValueError as error:
            if not (document := _json_lines(content)):
                problem = f"is not JSON: {error}" if content.strip() else "is empty"
                raise UsageError(f"{path} {problem}. A report takes {_FORMATS}.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be read.") from None
    if not isinstance(document, dict) or "step" in document:
        return {"metrics": document if isinstance(document, list) else [document]}
    refuse_newer(int(finite(document.get("schema_version")) or 1), path)
    return document


def file_source(document: Json, path: Path, title: str) -> Source:
    readers: list[tuple[str, type, Callable[[Json, str], Source]]] = [
        ("commands", list, _pipeline_log),
        ("run", dict, _run_record),
        ("experiments", list, _catalog),
        ("epochs", list, _router_report),
        ("metrics", list, _step_metrics),
    ]
    for key, kind, reader in readers:
        if isinstance(document.get(key), kind):
            if reader is _step_metrics and all(finite(row.get("step")) is None for row in _objects(document[key])):
                raise UsageError(f"{path} has no row with a number under `step`. A report takes {_FORMATS}.")
            try:
                return reader(document, title)
            except RecursionError:
                raise UsageError(f"{path} is nested too deeply to be read.") from None
    raise UsageError(f"{path} is in no format that a report takes: {_FORMATS}.")


def _json_lines(content: str) -> list[Json]:
    lines, rows = [line for line in content.split("\n") if line.strip()], []
    for line in lines:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    # A crash tears a line now and then. If most are no rows, this is a broken document.
    return _objects(rows) if 2 * len(_objects(rows)) >= len(lines) else []


def _step_metrics(document: Json, title: str) -> Source:
    """A file that holds several runs has a curve for each `run_id`."""
    by_run: dict[str, list[Json]] = {}
    for row in _objects(document["metrics"]):
        by_run.setdefault(_words(row.get("run_id")), []).append(row)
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
    steps = [step for row in _objects(document["metrics"]) if (step := finite(row.get("step"))) is not None]
    facts[1:] = [
        Fact("last step", number(max(steps))),
        Fact("metrics", number(len({metric for line in lines for metric in line.series})), "with a value"),
    ]
    sections: dict[str, list[Block]] = {"Evaluations": _table(["run", "evaluation", "first", "last", "highest"], rows)}
    about = ["step metrics", *(f"run {run}" for run in by_run if run and len(by_run) == 1)]
    return Source(title, about, facts=facts, sections=sections, lines=lines, runs=names)


def _run_record(document: Json, title: str) -> Source:
    run = document["run"]
    seconds = None
    with contextlib.suppress(KeyError, TypeError, ValueError):
        seconds = (
            datetime.fromisoformat(run["completed_at"]) - datetime.fromisoformat(run["started_at"])
        ).total_seconds()
    facts = [Fact(name, _words(run.get(name))) for name in ("base_model", "max_steps", "batch_size", "learning_rate")]
    uses = [("training", run), ("evaluation", _object(run.get("eval_config")))]
    environments = [
        [Cell(use), *(Cell(_words(environment.get(key)), style="text") for key in ("name", "id", "version", "args"))]
        for use, owner in uses
        for environment in _objects(owner.get("environments"))
    ]
    rest = {name: value for name, value in run.items() if name not in ("environments", "run_config")}
    rest["eval_config"] = {name: value for name, value in uses[1][1].items() if name != "environments"}
    message, advice = _words(run.get("error_message")), _words(run.get("failure_analysis"))
    sections: dict[str, list[Block]] = {
        "Failures": [Failure("run", "failed", "bad", "", message, advice)] if message or advice else [],
        "Run": [
            *_table(["environment for", "name", "id", "version", "arguments"], environments),
            *_pairs(rest),
            *_folded("run_config", _pairs(run.get("run_config"))),
        ],
    }
    notes = [Note(_words(run[name]), "warn") for name in ("notice", "queue_reason") if run.get(name)]
    about = ["run record", _words(run.get("name"))]
    facts = _known([*facts, Fact("time", elapsed(seconds))])
    return Source(title, about, _words(run.get("status")), facts, notes, sections)


def _pipeline_log(document: Json, title: str) -> Source:
    commands: list[Json] = [
        {
            "args": [text(word) for word in args] if isinstance(args := row.get("args", []), list) else [text(args)],
            "returncode": finite(row.get("returncode")),
            "elapsed_seconds": finite(row.get("elapsed_seconds")),
        }
        for row in _objects(document["commands"])
    ]
    whole, rows, failures = sum(row["elapsed_seconds"] or 0 for row in commands), [], list[Block]()
    names = [_command_name(command["args"]) for command in commands]
    for place, (name, command) in enumerate(zip(names, commands, strict=True), 1):
        line, outcome, code = shlex.join(command["args"]), outcome_of(command), command["returncode"]
        ending = outcome if outcome != "failed" else "unknown exit code" if code is None else f"exit code {code}"
        state = Cell(ending, style="bad" if outcome == "failed" else "dim")
        times = time_cells(command["elapsed_seconds"], whole)
        rows.append([number_cell(place), Cell(name, style="name"), state, *times, Cell(line, style="code")])
        failures += [Failure(name, ending, "bad", message=line)] if outcome == "failed" else []
    gates = [gate_fact(name, document[name]) for name in BUILT_IN_GATES if isinstance(document.get(name), bool)]
    start, end = finite(document.get("started_at")), finite(document.get("finished_at"))
    completed = _texts(document.get("completed_run_ids"))
    facts = [
        Fact("completed runs", str(len(completed)), ", ".join(completed[:3])),
        *gates,
        Fact("commands", number(len(commands)), f"{len(failures)} failed" if failures else ""),
        Fact("time", elapsed(end - start if start and end else whole)),
    ]
    status = _words(document.get("status"))
    failed = [gate.label for gate in gates if gate.tone == "bad" and status == "ok"]
    notes = [Note(f"The status is ok, although the gate {name} failed.", "bad") for name in failed]
    labels = [
        f"{name} {_words(document[name])}" for name in ("training_mode", "artifact_repo_id") if document.get(name)
    ]
    about = ["pipeline log", *_texts(document.get("model_sweep")), *labels, date(start)]
    sections = {
        "Failures": failures,
        "Timeline": commands_in_a_row(commands, names),
        "Commands": _table(["#", "command", "ending", "time", "share", "command line"], rows),
    }
    return Source(title, about, status, facts, notes, sections)


def _command_name(args: list[str]) -> str:
    if args[:1] == [REUSE]:
        return " ".join(args[1:2]) or REUSE
    words = (PurePosixPath(word).name for word in args if not word.startswith("-"))
    return next((word for word in words if not word.startswith("python")), "command")[:80]


def _catalog(document: Json, title: str) -> Source:
    experiments, references = _objects(document["experiments"]), _texts(document.get("reference_experiments"))
    names, pinned = [_words(each.get("experiment_id")) for each in experiments], set(references)
    rows = [
        [
            Cell(name, style="name"),
            Cell("reference" if name in pinned else "", style="good"),
            Cell(_words(each.get("kind"))),
            number_cell(each.get("segments")),
            Cell(_words(each.get("path")), style="code dim"),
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
    blocks = [*_table(["experiment", "pinned", "kind", "segments", "path"], rows), *_pairs(listed)]
    updated = _words(document.get("updated_at"))
    return Source(title, ["catalog", updated and f"updated {updated}"], facts=facts, sections={"Experiments": blocks})


def _router_report(document: Json, title: str) -> Source:
    epochs, api = _objects(document["epochs"]), _object(document.get("api"))
    last, total = epochs[-1] if epochs else {}, _object(api.get("_total"))
    accuracy = number(last.get("accuracy"))
    facts = [
        Fact("accuracy", accuracy and f"{accuracy}%", "in the last epoch"),
        Fact("mean reward", number(last.get("avg_reward")), "in the last epoch"),
        Fact("API cost", dollars(total.get("cost_usd"))),
        Fact("API calls", number(total.get("calls"))),
        Fact("peak GPU memory", f"{_words(document['peak_vram_gb'])} GB" if document.get("peak_vram_gb") else ""),
    ]
    figures = ("epoch", "avg_reward", "avg_loss", "accuracy")
    by_epoch = [
        [*(number_cell(epoch.get(name)) for name in figures), *_spent(_object(_object(epoch.get("api")).get("_total")))]
        for epoch in epochs
    ]
    models = [
        [Cell(tag), *(Cell(_words(_object(usage).get(key))) for key in ("model", "provider")), *_spent(_object(usage))]
        for tag, usage in api.items()
        if tag != "_total"
    ]
    spent = ["calls", "tokens in", "tokens out", "cost"]
    blocks = [
        *_table(["epoch", "mean reward", "mean loss", "accuracy (%)", *spent], by_epoch),
        *_table(["tag", "model", "provider", *spent], models),
        *_folded("Reward terms", _pairs(document.get("rewards")), open=True),
        *_folded("Settings", _pairs(document.get("config")), open=True),
    ]
    # One epoch is a row of the table, and no curve.
    rows = [{name: epoch.get(name) for name in figures} for epoch in epochs if epochs[1:]]
    lines = [Line(title, [title], "", series_of(rows, "epoch"), "epoch")]
    notes = [Note(_words(document["stop_reason"]), "warn")] if document.get("stop_reason") else []
    about = ["router report" if models else "RL report", _words(document.get("version")), _words(document.get("gpu"))]
    status = "stopped early" if document.get("stopped_early") is True else ""
    return Source(
        title,
        about,
        status,
        _known(facts),
        notes,
        {"Router" if models else "Epochs": blocks},
        lines,
        [title] if rows else [],
    )


def _spent(usage: Json) -> list[Cell]:
    cost = usage.get("cost_usd")
    return [*(number_cell(usage.get(key)) for key in ("calls", "in_tok", "out_tok")), number_cell(cost, dollars(cost))]


def _table(columns: list[str], rows: list[list[Cell]]) -> list[Block]:
    return [Table(columns, rows)] if rows else []


def _pairs(settings: Any) -> list[Block]:
    pairs = [(name, text(value)) for name, value in flattened(_object(settings)) if value is not None]
    return [Pairs(pairs)] if pairs else []


def _folded(title: str, blocks: list[Block], *, open: bool = False) -> list[Block]:
    return [Fold(title, blocks, open)] if blocks else []


def _known(facts: list[Fact]) -> list[Fact]:
    return [fact for fact in facts if fact.value]


def _words(value: Any) -> str:
    return "" if value is None else text(value)


def _texts(value: Any) -> list[str]:
    return [text(item) for item in value] if isinstance(value, list) else []


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
