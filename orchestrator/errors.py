"""Errors that are the user's to mend."""

import difflib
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
