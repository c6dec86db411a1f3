"""Failures that the user can mend, and the hint that a misspelt name gets."""

import difflib
from collections.abc import Iterable


class StageError(Exception):
    """It is shown as one message, with no traceback."""


def near_match(word: str, known: Iterable[str], most: int = 1) -> str:
    """A sentence to add to a message, after its own last word. Empty if nothing is near."""
    matches = difflib.get_close_matches(word, known, n=most)
    return f". Did you mean {' or '.join(matches)}?" if matches else ""
