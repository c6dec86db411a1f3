"""Finds a source's local files, and hands each to the reader of its format."""

import difflib
import glob
from collections.abc import Iterator
from pathlib import Path

from workers.data.json_files import read_json
from workers.data.records import Record
from workers.data.settings import Source
from workers.data.tables import read_table
from workers.data.text_files import TextFile
from workers.stage.errors import StageError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def find_files(pattern: str) -> list[Path]:
    """A file, the matches of a glob, or the data files in a folder."""
    path = Path(pattern).expanduser()
    if path.is_file():
        files = [path]
    elif path.is_dir():
        # Hidden folders hold stale copies, such as Jupyter's checkpoints.
        shown = (file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts))
        files = sorted(file for file in shown if file.is_file() and _format(file) in FORMATS)
    else:
        files = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
    if not files:
        raise StageError(f"{pattern} names no data file{_hint(path)}")
    for file in files:
        # Excel gives its "Unicode text", which is TSV, the name .txt.
        if _format(file) not in (*FORMATS, ".txt"):
            raise StageError(f"{file} is not of a known format. Save it as one of {', '.join(FORMATS)}")
    return files


def read_files(source: Source, wanted: set[str]) -> Iterator[Record]:
    for path in find_files(str(source.path)):
        kind = _format(path)
        try:
            if kind == ".parquet":
                yield from _read_parquet(path)
            elif "json" in kind:
                yield from read_json(TextFile(path, source.encoding), wanted, named_as_lines=kind != ".json")
            else:
                usual = "," if kind == ".csv" else "\t"
                yield from read_table(TextFile(path, source.encoding), wanted, source.delimiter, usual)
        except OSError as error:
            raise StageError(f"cannot read {path}: {error.strerror or error}") from None


def _read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(f"{path}, row {number}", row)
    except pyarrow.ArrowException as error:
        raise StageError(f"{path} is not a readable Parquet file: {error}") from None


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _hint(path: Path) -> str:
    neighbours = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
    if near := difflib.get_close_matches(path.name, neighbours, n=1):
        return f". Did you mean {path.with_name(near[0])}?"
    if len(path.parts) == 2 and not path.suffix:
        return f". A data set of the Hub is written '{{hub: {path}}}'"
    return ""
