"""Finds the files that a path names, and hands each to the reader of its format."""

import difflib
import glob
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from workers.data.cells import parsed
from workers.data.documents import PASSAGE_CHARACTERS, read_document
from workers.data.json_files import read_json
from workers.data.records import Record
from workers.data.settings import Source
from workers.data.spreadsheets import read_workbook
from workers.data.tables import read_table, table_header
from workers.data.text_files import TextFile
from workers.stage.errors import StageError

WORKBOOKS = (".xlsx", ".xlsm")
ROW_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *WORKBOOKS)
DOCUMENTS = (".txt", ".md", ".markdown")
FORMATS = (*ROW_FORMATS, *DOCUMENTS)
# What lies beside the data in a folder. Excel keeps a `~$` file while a workbook is open.
NOT_DATA = re.compile(r"~\$.*|(readme|licen[cs]e|copying|notice)(\.txt|\.md|\.markdown)", re.IGNORECASE)
NAMES_SHOWN = 100


def find_files(pattern: str) -> tuple[list[Path], list[Path]]:
    """A file, the matches of a glob, or the files in a folder: those that may hold data, and the others."""
    path = Path(pattern).expanduser()
    if path.is_file():
        found = files = [path]
    elif path.is_dir():
        # Hidden folders hold stale copies, such as Jupyter's checkpoints.
        shown = (file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts))
        found = sorted(filter(Path.is_file, shown))
        files = [file for file in found if format_of(file) in FORMATS and not NOT_DATA.fullmatch(file.name)]
    else:
        found = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
        files = [file for file in found if not file.name.startswith("~$")]
    if not files:
        raise StageError(f"{pattern} names no data file{f', only {_listed(found)}' if found else _hint(path)}")
    for file in files:
        if format_of(file) not in FORMATS:
            raise StageError(f"{file} is not of a known format. Save it as one of {', '.join(FORMATS)}")
    return files, sorted(set(found) - set(files))


def read_files(source: Source, wanted: set[str], named: bool, say: Callable[[str], None]) -> Iterator[Record]:
    """`wanted` are names that a header may hold, and `named` is whether the user gave them."""
    for path, kind in _chosen(source, wanted, named, say).items():
        try:
            if kind == ".parquet":
                yield from _read_parquet(path)
            elif kind in WORKBOOKS:
                yield from read_workbook(path, wanted, source.sheet, say)
            elif kind in DOCUMENTS:
                yield from read_document(TextFile(path, source.encoding), source.max_characters or PASSAGE_CHARACTERS)
            elif "json" in kind:
                yield from read_json(TextFile(path, source.encoding), wanted, named_as_lines=kind != ".json")
            else:
                usual = "," if kind == ".csv" else "\t"
                yield from read_table(TextFile(path, source.encoding), wanted, source.delimiter, usual)
        except OSError as error:
            raise StageError(f"cannot read {path}: {error.strerror or error}") from None


def _chosen(source: Source, wanted: set[str], named: bool, say: Callable[[str], None]) -> dict[Path, str]:
    """The files to read, each with its format. Rows and documents are never mixed by accident."""
    files, left_out = find_files(str(source.path))
    in_folder = Path(str(source.path)).expanduser().is_dir()
    kinds = {path: format_of(path) for path in files}
    beside_rows = in_folder and any(kind in ROW_FORMATS for kind in kinds.values())
    for path in [path for path in files if kinds[path] == ".txt"]:
        # One that cannot be read is left out, or says why when its turn comes.
        with suppress(StageError, OSError):
            kinds[path] = _format_of_text(path, source, wanted, must_fit=bool(beside_rows or source.text_column))
        if kinds[path] == ".txt" and (named or source.delimiter) and not in_folder:
            kinds[path] = ".tsv"
    documents = [path for path in files if kinds[path] in DOCUMENTS]
    if documents and (named or len(documents) < len(files)):
        if not (beside_rows or (in_folder and named)) or len(documents) == len(files):
            rows = next((path for path in files if path not in documents), None)
            raise StageError(
                f"{documents[0]} is plain text, but {f'{rows} holds rows' if rows else 'the task names columns'}. "
                "Give plain text a source of its own: '{path: \"notes/*.md\", text_column: text}'"
            )
        left_out = sorted(left_out + documents)
        kinds = {path: kind for path, kind in kinds.items() if kind not in DOCUMENTS}
    if left_out:
        say(f"{source.path}: files left out, as they hold no data of its kind: {_listed(left_out)}")
    if in_folder and (len(set(map(format_of, kinds))) > 1 or _are_splits(list(kinds))):
        say(f"{source.path}: files read: {_listed(list(kinds))}")
    for setting, formats in (("sheet", WORKBOOKS), ("max_characters", DOCUMENTS)):
        if getattr(source, setting) and not any(kind in formats for kind in kinds.values()):
            raise StageError(f"{setting} is for {' and '.join(formats[:2])} files, and {source.path} has none")
    return kinds


def _are_splits(files: list[Path]) -> bool:
    """Whether a folder seems to hold a whole data set, whose held-out rows the user may not mean to read."""
    words = {word for file in files for word in re.split(r"[^a-z]", f"{file.parent.name}/{file.name}".lower())}
    return "train" in words and not words.isdisjoint(("test", "validation", "valid", "val", "dev", "eval"))


def _format_of_text(path: Path, source: Source, wanted: set[str], must_fit: bool) -> str:
    """Excel gives its "Unicode text", which is TSV, the name .txt, and some scripts give it to JSON lines."""
    file = TextFile(path, source.encoding, quiet=True)
    first = parsed(next((line for line in islice(file.lines(), 100) if line.strip()), ""))
    if isinstance(first, dict) and (not must_fit or wanted.intersection(first)):
        return ".jsonl"
    header = table_header(file, wanted, source.delimiter)
    return ".tsv" if header and (not must_fit or wanted.intersection(header.names)) else ".txt"


def _read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(f"{path}, row {number}", row, padded=True)
    except pyarrow.ArrowException as error:
        raise StageError(f"{path} is not a readable Parquet file: {error}") from None


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _listed(files: list[Path]) -> str:
    more = f" and {len(files) - NAMES_SHOWN:,} more" if len(files) > NAMES_SHOWN else ""
    return ", ".join(map(str, files[:NAMES_SHOWN])) + more


def _hint(path: Path) -> str:
    neighbours = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
    if near := difflib.get_close_matches(path.name, neighbours, n=1):
        return f". Did you mean {path.with_name(near[0])}?"
    if len(path.parts) == 2 and not path.suffix:
        return f". A data set of the Hub is written '{{hub: {path}}}'"
    return ""
