"""The commands of a pipeline that ran them one after another."""

import shlex
from pathlib import PurePosixPath

from orchestrator.report.blocks import Block, Cell, Fact, Failure, Note
from orchestrator.report.formats.lenient import as_number, as_objects, as_text, as_texts, table_of
from orchestrator.report.source import Source
from orchestrator.report.timeline import commands_in_a_row, outcome_of, time_cells
from orchestrator.report.words import date, elapsed, gate_fact, number, number_cell, text
from orchestrator.store.documents import Json
from orchestrator.store.history import REUSE
from orchestrator.store.manifest import BUILT_IN_GATES


def pipeline_log_source(document: Json, title: str) -> Source:
    commands: list[Json] = [
        {
            "args": [text(word) for word in args] if isinstance(args := row.get("args", []), list) else [text(args)],
            "returncode": as_number(row.get("returncode")),
            "elapsed_seconds": as_number(row.get("elapsed_seconds")),
        }
        for row in as_objects(document["commands"])
    ]
    whole, rows, failures = sum(row["elapsed_seconds"] or 0 for row in commands), [], list[Block]()
    names = [_command_name(command["args"]) for command in commands]
    for place, (name, command) in enumerate(zip(names, commands, strict=True), 1):
        line, outcome, code = shlex.join(command["args"]), outcome_of(command), command["returncode"]
        ending = outcome if outcome != "failed" else "unknown exit code" if code is None else f"exit code {code:g}"
        state = Cell(ending, style="bad" if outcome == "failed" else "dim")
        times = time_cells(command["elapsed_seconds"], whole)
        rows.append([number_cell(place), Cell(name, style="name"), state, *times, Cell(line, style="code")])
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
    sections = {
        "Failures": failures,
        "Timeline": commands_in_a_row(commands, names),
        "Commands": table_of(["#", "command", "ending", "time", "share", "command line"], rows),
    }
    return Source(title, about, status, facts, notes, sections)


def _command_name(args: list[str]) -> str:
    if args[:1] == [REUSE]:
        return " ".join(args[1:2]) or REUSE
    words = (PurePosixPath(word).name for word in args if not word.startswith("-"))
    return next((word for word in words if not word.startswith("python")), "command")[:80]
