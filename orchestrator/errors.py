"""Errors that are the user's to mend."""

import difflib
import re
from collections.abc import Iterable


class UsageError(Exception):
    """Bad usage or config, found before anything ran: one message, no traceback, exit code 2."""


def near_match(word: object, choices: Iterable[object], *, list_all: bool = True) -> str:
    """A sentence to append to an error: the likeliest choice or, failing that, the choices."""
    names = [str(choice) for choice in choices]
    if matches := difflib.get_close_matches(str(word), names, n=1):
        return f" Did you mean {matches[0]}?"
    if not names or not list_all:
        return ""
    return f" Choose from: {', '.join(names[:24])}{', ...' if len(names) > 24 else ''}."


# Control characters, those that reorder or break a line, and halves of a character, which cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, lines: bool = False) -> str:
    """With what a terminal would obey spelt out, as in Python. With `lines`, line ends and tabs stay."""
    return _UNPRINTABLE.sub(lambda found: found[0] if lines and found[0] in "\n\t" else ascii(found[0])[1:-1], text)
