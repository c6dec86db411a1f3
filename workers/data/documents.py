"""Plain text for continued pretraining. A document is cut into rows at the ends of its paragraphs."""

import re
from collections.abc import Iterator

from workers.data.records import Record, UnusableRow
from workers.data.text_files import TextFile

PASSAGE_CHARACTERS = 2000
# Where to cut, from best to worst: after a paragraph, a line, a sentence, a word.
BREAKS = [re.compile(pattern) for pattern in (r"\n[ \t]*\n", r"\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\s")]


def read_document(file: TextFile, most: int) -> Iterator[Record]:
    """Rows with the one column `text`, of at most `most` characters."""
    line = 1
    for passage in _passages(file, most):
        yield Record(f"{file.path}, line {line}", {"text": passage} if passage.strip() else UnusableRow("blank"))
        line += passage.count("\n")


def _passages(file: TextFile, most: int) -> Iterator[str]:
    text = ""
    for line in file.lines():
        text, start = text + line, 0
        while len(text) - start > most:
            # A cut in the first quarter would leave a heading alone.
            ends = ([m.end() for m in end.finditer(text, start + most // 4, start + most)] for end in BREAKS)
            cut = next(filter(None, ends), [start + most])[-1]
            yield text[start:cut]
            start = cut
        text = text[start:]
    yield text
