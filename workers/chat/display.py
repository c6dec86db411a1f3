"""Shows a sample as text, with the part that carries loss told apart."""

import re
from itertools import groupby
from typing import Any

from workers.models.sample import Sample

BRACKETS = "⟦⟧"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def spans(sample: Sample, tokenizer: Any) -> list[tuple[str, bool]]:
    """The sample's text in pieces, each with whether it carries loss."""
    targets, pieces, end, before = set(sample.targets), [], 0, ""
    for trained, run in groupby(range(len(sample.tokens)), targets.__contains__):
        end += len(list(run))
        # From the start each time, since SentencePiece drops the space with which a piece begins.
        text = tokenizer.decode(sample.tokens[:end], clean_up_tokenization_spaces=False)
        pieces.append((text[len(before) :], trained))
        before = text
    return pieces


def printable(text: str) -> str:
    """A terminal would obey the control characters in a row."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def bracketed(pieces: list[tuple[str, bool]]) -> str:
    """For where there is no colour."""
    return printable("".join(text.join(BRACKETS) if trained else text for text, trained in pieces))
