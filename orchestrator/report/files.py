"""Reads another run's file, and tells its format from its content."""

import io
import json
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.formatting import finite
from orchestrator.records import Json
from orchestrator.report.blocks import Source
from orchestrator.report.epoch_report import EPOCH_REPORT
from orchestrator.report.other_runs import CATALOG, PIPELINE_LOG, RUN_RECORD, STEP_METRICS, as_objects
from orchestrator.store.documents import refuse_newer

# In the order in which they are tried: a file of another format may have `metrics` too.
_FORMATS = (PIPELINE_LOG, RUN_RECORD, CATALOG, EPOCH_REPORT, STEP_METRICS)
_ACCEPTED = "{}, {}, {}, {} or {}".format(
    *(each.description for each in (STEP_METRICS, RUN_RECORD, PIPELINE_LOG, CATALOG, EPOCH_REPORT))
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
    found = next((each for each in _FORMATS if isinstance(document.get(each.key), each.kind)), None)
    if found is None:
        raise UsageError(f"{path} is in no format that a report takes: {_ACCEPTED}.")
    if found is STEP_METRICS and all(finite(row.get("step")) is None for row in as_objects(document[found.key])):
        raise UsageError(f"{path} has no row with a number under `step`. A report takes {_ACCEPTED}.")
    try:
        return found.read(document, title)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be read.") from None


def _json_lines(content: str) -> list[Json | None]:
    """None stands for a line that cannot be read."""
    rows: list[Json | None] = []
    for line in filter(str.strip, io.StringIO(content, newline=None)):
        try:
            rows.append(json.loads(line))
        except ValueError:
            rows.append(None)
    # A crash tears a line now and then. If most are no rows, this is a broken document.
    return rows if 2 * len(as_objects(rows)) >= len(rows) else []
