"""Reads the lines of a text file, whatever its encoding, line ends and compression."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from workers.data.records import MAX_ROW_CHARACTERS, TOO_LARGE
from workers.stage.errors import StageError

BLOCK = 1 << 20
# Given every encoding to choose from, chardet misreads many Western files that have few accents.
ENCODINGS = ("ascii", "utf-8", "utf-16-le", "utf-16-be", "cp1252")
# Windows-1252 decodes almost any bytes. These would be mojibake: UTF-8's letters, and words in another script.
NOT_WESTERN = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\x82][\x80-\xbf]|\xf0\x9f[\x80-\xbf]{2}|[\x80-\xff]{5}")


class TextFile:
    def __init__(self, path: Path, encoding: str | None, quiet: bool = False) -> None:
        self.path = path
        self.encoding = encoding or self._detect_encoding()
        if not encoding and self.encoding == "cp1252" and (line := self._first_bad_line("utf-8")):
            if any(map(NOT_WESTERN.search, self._blocks(BLOCK))):
                raise self._undecodable(line, "it is not valid UTF-8, and the file does not look like Windows-1252")
            if not quiet:
                print(f"{path}: read as Windows-1252, because line {line} is not UTF-8")

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Every kind of line end reads as a line feed."""
        try:
            with self._bytes() as raw, io.TextIOWrapper(raw, self.encoding) as file:
                yield file
        except UnicodeError:
            cause = f"it is not valid {self.encoding.upper()}"
            raise self._undecodable(self._first_bad_line(self.encoding), cause) from None

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise StageError(f"{self.path}, line {number}: {TOO_LARGE}")
                if "\0" in line:
                    raise StageError(f"{self.path}, line {number}: a NUL character. The file is damaged, or not text")
                yield line.lstrip("\ufeff")  # files that were joined have a byte-order mark at each seam

    @contextmanager
    def _bytes(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise StageError(f"{self.path}: the gzip file is damaged or cut short ({error})") from None

    def _blocks(self, size: int) -> Iterator[bytes]:
        with self._bytes() as file:
            yield from iter(lambda: file.read(size), b"")

    def _detect_encoding(self) -> str:
        blocks = self._blocks(4096)
        head = next(blocks, b"")
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise StageError(f"{self.path} is a spreadsheet or a zip archive. Save the table as CSV, or name it .xlsx")
        # chardet mistakes the byte order of UTF-16 that has no byte-order mark and few letters, such as sums.
        if (encoding := json.detect_encoding(head)) != "utf-8":
            return encoding
        import chardet

        # The sample leaves out plain ASCII, since the first accent may come after megabytes of it.
        # It starts with blank lines, or chardet would take a table whose first column is BMI for a bitmap.
        sample = b"\n\n" + head + b"".join(islice((block for block in blocks if not block.isascii()), 64))
        return chardet.detect(sample, include_encodings=ENCODINGS, compat_names=False)["encoding"] or "utf-8"

    def _first_bad_line(self, encoding: str) -> int | None:
        line = 1
        try:
            for text in codecs.iterdecode(self._blocks(BLOCK), encoding):
                line += text.count("\n")
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].decode(encoding, "replace").count("\n")
        except UnicodeError:
            return line
        return None

    def _undecodable(self, line: int | None, cause: str) -> StageError:
        return StageError(
            f"{self.path}, line {line or 1}: {cause}. Save the file as UTF-8, or name its encoding: "
            f"'task.train={{path: {self.path}, encoding: cp1251}}'"
        )
