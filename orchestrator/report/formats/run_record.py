"""The settings and status of an RL run."""

import contextlib
from datetime import datetime

from orchestrator.report.blocks import Block, Cell, Fact, Failure, Note
from orchestrator.report.formats.lenient import as_object, as_objects, as_text, folded, known, pairs_of, table_of
from orchestrator.report.source import Source
from orchestrator.report.words import elapsed
from orchestrator.store.documents import Json


def run_record_source(document: Json, title: str) -> Source:
    run = document["run"]
    seconds = None
    with contextlib.suppress(KeyError, TypeError, ValueError):
        seconds = (
            datetime.fromisoformat(run["completed_at"]) - datetime.fromisoformat(run["started_at"])
        ).total_seconds()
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
