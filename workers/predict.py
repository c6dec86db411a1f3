"""Write a file's rows out again, each with a model's reply. The model is prompted as it was in training."""

import fcntl
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PositiveInt, ValidationError, model_validator

from workers.data.files import find_files
from workers.data.records import Row, plain_name
from workers.data.settings import Source
from workers.inference.labelling import replies_to
from workers.inference.model import find_model
from workers.inference.output import FORMATS, write_rows
from workers.inference.rows import InputRow, read_rows
from workers.inference.settings import InferenceSettings
from workers.stage.command import main
from workers.stage.errors import StageError

# Each is a column, whose name follows that of the replies. All but the first are there only if a row has one.
_PARTS = ("status", "reasoning", "tool_calls", "error")
_MEANINGS = {
    "truncated": "were cut off: raise --max-tokens, or --max-length",
    "too_long": "leave no room for a reply: raise --max-length",
    "empty": "have no prompt",
    "not_data": "are a repeated header or a total",
    "missing_column": "lack a column of the prompt",
    "tool_calls": "call tools, which --tools would run",
    "max_turns": "were still calling tools when their turns ran out",
    "failed": "failed",
}


class Settings(InferenceSettings):
    input: str
    """A file, a glob or a folder, in any format that a task's rows can have. A .txt file has a prompt on each line."""
    output: Path
    """The file to write: .csv, .tsv, .jsonl, .json, .parquet or .xlsx."""
    column: Annotated[str, Field(min_length=1)] = "reply"
    """The column of the replies. Another, with _status after this name, says how each went."""
    encoding: str | None = None
    """The input's, such as cp1251. Unset, it is detected."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The input's. Unset, it is detected."""
    sheet: str | None = None
    """The input's. Unset, every visible one that has the columns."""
    sample_batch_size: PositiveInt | None = None
    """Replies at once: lower it to save memory. Unset, what fits."""

    @model_validator(mode="after")
    def _names_files(self) -> Self:
        if self.output.suffix.lower() not in FORMATS or self.output.is_dir():
            raise ValueError(f"--output {self.output} must be a file that ends in one of {', '.join(FORMATS)}")
        try:
            _ = self.source
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
        return self

    @property
    def source(self) -> Source:
        return Source(path=self.input, encoding=self.encoding, delimiter=self.delimiter, sheet=self.sheet)


def run(settings: Settings) -> None:
    output, files = settings.output.expanduser(), find_files(settings.input)[0]
    if output.exists() and any(map(output.samefile, files)):
        raise StageError(f"--output {output} is also the input. Name another file.")
    names = {"text": settings.column} | {part: f"{settings.column}_{part}" for part in _PARTS}
    with tempfile.TemporaryDirectory(prefix="predict-") as scratch:
        model = find_model(settings, Path(scratch))
        rows = read_rows(settings.source, model.prompting, may_guess=not settings.prompt)
        _refuse_overwriting(rows, list(names.values()), settings.input)
        problems = [row.problem for row in rows if row.problem]
        with _unfinished(output) as folder:
            replies = iter(replies_to(problems, model, settings, folder, settings.sample_batch_size))
            results: list[Row] = [
                dict(next(replies)) if row.problem else {"status": row.status, "error": row.error} for row in rows
            ]
            _write(output, rows, results, names, files)
    _summarize(rows, results, output, names["status"])


@contextmanager
def _unfinished(output: Path) -> Iterator[Path]:
    """Keeps the replies until `output` is written. Its name lacks the suffix, so they serve another format too."""
    folder = output.with_name(f".{output.stem}.unfinished")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise StageError(f"cannot write to {output.parent}: {error.strerror}. Name another --output.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StageError(f"another run is writing {output.with_suffix('.*')}. Name another --output.") from None
        except OSError:  # Some network file systems have no locks.
            pass
        try:
            yield folder
        except KeyboardInterrupt:
            print("\nStopped. The same command goes on from here", file=sys.stderr)
            sys.exit(130)
        shutil.rmtree(folder, ignore_errors=True)


def _write(output: Path, rows: list[InputRow], results: list[Row], names: dict[str, str], files: list[Path]) -> None:
    added = {part: name for part, name in names.items() if part == "text" or any(each.get(part) for each in results)}
    labelled = [
        row.cells | {name: result.get(part) for part, name in added.items()}
        for row, result in zip(rows, results, strict=True)
    ]
    is_parquet = [path.suffix.lower() for path in files] == [".parquet"]
    try:
        write_rows(output, labelled, list(added.values()), files[0] if is_parquet else None)
    except OSError as error:
        raise StageError(f"cannot write {output}: {error.strerror}. The replies are kept for the next run.") from None


def _refuse_overwriting(rows: list[InputRow], added: list[str], source: str) -> None:
    taken = {plain_name(name): name for name in {name for row in rows for name in row.cells}}
    for name in added:
        if plain_name(name) in taken:
            raise StageError(
                f"{source} has a column {taken[plain_name(name)]} already. "
                f"Give the replies another name: --column new_{added[0]}"
            )


def _summarize(rows: list[InputRow], results: list[Row], output: Path, column: str) -> None:
    counts = Counter(result["status"] for result in results)
    print(f"Wrote {len(rows):,} rows to {output}, of which {counts.pop('ok', 0):,} have {column} ok")
    for status, count in counts.most_common():
        row, result = next(pair for pair in zip(rows, results, strict=True) if pair[1]["status"] == status)
        why = f": {result['error']}" if result.get("error") else ""
        print(f"  {status}: {count:,} {_MEANINGS[status]} (first at {row.place}{why})")
    if not any("text" in result for result in results):
        raise StageError("no row got a reply.")


if __name__ == "__main__":
    main(Settings, run, __doc__)
