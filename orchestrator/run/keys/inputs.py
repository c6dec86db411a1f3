"""The scripts and inputs whose content is in a key, and whether they still are what was keyed."""

import time
from dataclasses import dataclass
from pathlib import Path

from orchestrator.store.digests import Digests, matching_files, stamp_of

_SHARE_OF_TIME = 0.01


@dataclass(frozen=True)
class KeyedInput:
    """The files that a path or glob matches. `stamp` is a cheap sign of a change, and `digest` is of their content."""

    pattern: str
    excluded: frozenset[Path]
    stamp: str
    digest: str

    @classmethod
    def read(cls, pattern: str, excluded: frozenset[Path], digests: Digests) -> "KeyedInput":
        files = matching_files(pattern, excluded)
        # The stamp comes first, so that an edit between the two shows as a change.
        return cls(pattern, excluded, stamp_of(files), digests.of_files(files))

    def if_unchanged(self) -> "KeyedInput | None":
        """Itself, under a new stamp if the files were only touched. None if their content differs."""
        try:
            if stamp_of(matching_files(self.pattern, self.excluded)) == self.stamp:
                return self
            now = KeyedInput.read(self.pattern, self.excluded, Digests())
        except OSError:
            return None
        return now if now.digest == self.digest else None


class EditWatch:
    """Checks the inputs while the command runs too, to notice an edit that is undone before the end."""

    def __init__(self, inputs: tuple[KeyedInput, ...]) -> None:
        self._unchanged = list(inputs)
        self._edited: list[str] = []
        self._due = 0.0

    def check(self) -> list[str]:
        """All that has been seen edited so far."""
        started = time.monotonic()
        now = [(item.pattern, item.if_unchanged()) for item in self._unchanged]
        self._unchanged = [item for _, item in now if item]
        self._edited += [pattern for pattern, item in now if item is None]
        self._due = time.monotonic() + (time.monotonic() - started) / _SHARE_OF_TIME
        return self._edited

    def check_when_due(self) -> None:
        if time.monotonic() >= self._due:
            self.check()
