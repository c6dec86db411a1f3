"""Reads another run's file, and tells its format from its content."""

import json
from collections.abc import Callable
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.formatting import finite
from orchestrator.records import Json
from orchestrator.report.blocks import Source
from orchestrator.report.epoch_report import router_report_source
from orchestrator.report.other_runs import (
    as_objects,
    catalog_source,
    pipeline_log_source,
    run_record_source,
    step_metrics_source,
)
from orchestrator.store.documents import refuse_newer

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
        ("commands", list, pipeline_log_source),
        ("run", dict, run_record_source),
        ("experiments", list, catalog_source),
        ("epochs", list, router_report_source),
        ("metrics", list, step_metrics_source),
    ]
    for key, kind, reader in readers:
        if isinstance(document.get(key), kind):
            if reader is step_metrics_source and all(
                finite(row.get("step")) is None for row in as_objects(document[key])
            ):
                raise UsageError(f"{path} has no row with a number under `step`. A report takes {_FORMATS}.")
            try:
                return reader(document, title)
            except RecursionError:
                raise UsageError(f"{path} is nested too deeply to be read.") from None
    raise UsageError(f"{path} is in no format that a report takes: {_FORMATS}.")


def _json_lines(content: str) -> list[Json | None]:
    """None stands for a line that cannot be read."""
    rows: list[Json | None] = []
    for line in filter(str.strip, content.replace("\r", "\n").split("\n")):
        try:
            rows.append(json.loads(line))
        except ValueError:
            rows.append(None)
    # A crash tears a line now and then. If most are no rows, this is a broken document.
    return rows if 2 * len(as_objects(rows)) >= len(rows) else []
