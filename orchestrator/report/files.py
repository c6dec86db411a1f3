"""Reads another run's file, and tells its format from its content."""

import io
import json
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.formatting import finite
from orchestrator.records import Json
from orchestrator.report import other_runs
from orchestrator.report.blocks import Source
from orchestrator.store.documents import refuse_newer

# The key and the kind of value that tell each format. `metrics` is tried last: other formats may have it too.
_FORMATS = (
    ("commands", list, other_runs.pipeline_log_source),
    ("run", dict, other_runs.run_record_source),
    ("experiments", list, other_runs.catalog_source),
    ("epochs", list, other_runs.epoch_report_source),
    ("metrics", list, other_runs.step_metrics_source),
)
_ACCEPTED = (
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
                raise UsageError(f"{path} {problem}. A report takes {_ACCEPTED}.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be read.") from None
    if not isinstance(document, dict) or "step" in document:
        return {"metrics": document if isinstance(document, list) else [document]}
    refuse_newer(int(finite(document.get("schema_version")) or 1), path)
    return document


def file_source(document: Json, path: Path, title: str) -> Source:
    for key, kind, read in _FORMATS:
        if not isinstance(value := document.get(key), kind):
            continue
        if key == "metrics" and all(finite(row.get("step")) is None for row in other_runs.as_objects(value)):
            raise UsageError(f"{path} has no row with a number under `step`. A report takes {_ACCEPTED}.")
        try:
            return read(document, title)
        except RecursionError:
            raise UsageError(f"{path} is nested too deeply to be read.") from None
    raise UsageError(f"{path} is in no format that a report takes: {_ACCEPTED}.")


def _json_lines(content: str) -> list[Json | None]:
    """None stands for a line that cannot be read."""
    rows: list[Json | None] = []
    for line in filter(str.strip, io.StringIO(content, newline=None)):
        try:
            rows.append(json.loads(line))
        except ValueError:
            rows.append(None)
    # A crash tears a line now and then. If most are no rows, this is a broken document.
    return rows if 2 * len(other_runs.as_objects(rows)) >= len(rows) else []
