"""Reads another run's file, and tells its format from its content."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.formatting import finite
from orchestrator.records import Json
from orchestrator.report import other_runs
from orchestrator.report.blocks import Source
from orchestrator.store.documents import refuse_newer
from orchestrator.store.metrics import metrics_rows, metrics_state, whole_lines
from orchestrator.store.trainer_state import STATE_FILE

# The key and the kind of value that tell each format. `metrics` is tried last: other formats may have it too.
_FORMATS = (
    ("commands", list, other_runs.pipeline_log_source),
    ("run", dict, other_runs.run_record_source),
    ("experiments", list, other_runs.catalog_source),
    ("epochs", list, other_runs.epoch_report_source),
    ("metrics", list | Iterator, other_runs.step_metrics_source),
)
_STREAMED_FROM_BYTES = 1 << 22
_FIRST_LINES = 500
_ACCEPTED = (
    "step metrics (`metrics`, or JSON lines with a `step`), a run record (`run`), a pipeline log (`commands`), "
    "a catalog (`experiments`), a router report (`epochs`) or a Trainer's trainer_state.json"
)


def read_file(path: Path) -> Json:
    """JSON lines, and a bare list of rows, are read as step metrics. A large file's lines are read as they are used."""
    if path.name == STATE_FILE and metrics_state(path):
        return {"metrics": list(metrics_rows(path))}
    try:
        if path.stat().st_size >= _STREAMED_FROM_BYTES:
            first: list[object] = [
                {} if isinstance(row, dict) else None for row in islice(_streamed(path), _FIRST_LINES)
            ]
            if len(first) > 2 and _are_rows(first):
                return {"metrics": _streamed(path)}
        data = path.read_bytes()
        content = data.decode(json.detect_encoding(data), errors="replace")
        try:
            document = json.loads(content)
        except ValueError as error:
            if not _are_rows(document := list(_json_lines(io.StringIO(content, newline=None)))):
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
        if not isinstance(document.get(key), kind):
            continue
        try:
            return read(document, title)
        except other_runs.NoStepsError:
            raise UsageError(f"{path} has no row with a number under `step`. A report takes {_ACCEPTED}.") from None
        except RecursionError:
            raise UsageError(f"{path} is nested too deeply to be read.") from None
    raise UsageError(f"{path} is in no format that a report takes: {_ACCEPTED}.")


def _streamed(path: Path) -> Iterator[object]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, errors="replace") as file:
        yield from _json_lines(whole_lines(file))


def _json_lines(lines: Iterable[str]) -> Iterator[object]:
    """None stands for a line that cannot be read."""
    for line in filter(str.strip, lines):
        try:
            yield json.loads(line)
        except ValueError:
            yield None


def _are_rows(lines: Sequence[object]) -> bool:
    """A crash tears a line now and then. If most are no rows, this is a document, or a broken one."""
    return 2 * len(other_runs.as_objects(lines)) >= len(lines) > 0
