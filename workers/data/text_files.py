"""Reads the lines of a text file, whatever its encoding, line ends and compression."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from workers.data.records import MAX_ROW_CHARACTERS, TOO_LARGE
from workers.stage.errors import StageError

BLOCK = 1 << 20
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Western text has accented letters among plain ones. Whole words of high bytes are Cyrillic, Greek or East Asian.
FOREIGN_WORD = re.compile(rb"[\x80-\xff]{5}")
UTF8_LETTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\x82][\x80-\xbf]|\xf0\x9f[\x80-\xbf]{2}")


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.encoding = encoding or self._detect_encoding()

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Every kind of line end reads as a line feed."""
        try:
            with self._bytes() as raw, io.TextIOWrapper(raw, self.encoding) as file:
                yield file
        except UnicodeError:
            raise self._undecodable(self._first_bad_line(self.encoding), f"it is not valid {self.encoding}") from None

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise StageError(f"{self.path}, line {number}: {TOO_LARGE}")
                if "\0" in line:
                    raise StageError(f"{self.path}, line {number}: a NUL character. The file is damaged, or not text")
                yield line.lstrip("\ufeff")  # files that were joined have a mark at each seam

    @contextmanager
    def _bytes(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise StageError(f"{self.path}: the gzip file is damaged or cut short ({error})") from None

    def _detect_encoding(self) -> str:
        with self._bytes() as file:
            head = file.read(4096)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise StageError(f"{self.path} is a spreadsheet or a zip archive. Save the table as CSV")
        for mark, encoding in MARKS.items():
            if head.startswith(mark):
                return encoding
        even, odd = head[::2].count(0), head[1::2].count(0)
        if abs(even - odd) > len(head) / 16:
            return "utf-16-be" if even > odd else "utf-16-le"
        line = self._first_bad_line("utf-8")
        if line is None:
            return "utf-8"
        with self._bytes() as file:
            for block in iter(lambda: file.read(BLOCK), b""):
                if UTF8_LETTER.search(block) or FOREIGN_WORD.search(block):
                    raise self._undecodable(line, "it is not valid UTF-8, and the file does not look like Windows-1252")
        print(f"{self.path}: read as Windows-1252, because line {line} is not UTF-8")
        return "cp1252"

    def _first_bad_line(self, encoding: str) -> int | None:
        decoder, line, run = codecs.getincrementaldecoder(encoding)(), 1, 0
        with self._bytes() as file:
            try:
                # A line that is endless is refused by its reader, so there is no need to scan to its end.
                while run <= 8 * MAX_ROW_CHARACTERS and (block := file.read(BLOCK)):
                    breaks = decoder.decode(block).count("\n")
                    line, run = line + breaks, 0 if breaks or b"}" in block or b"\r" in block else run + len(block)
                decoder.decode(b"", final=run <= 8 * MAX_ROW_CHARACTERS)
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
