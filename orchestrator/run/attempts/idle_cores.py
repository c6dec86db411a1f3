"""Lends the embedded Ray's idle cores to the stages that run without a GPU, and takes them back."""

import contextlib
import math
import os
import time
from collections.abc import Collection
from pathlib import Path
from statistics import fmean

from orchestrator.run.attempts.running import RunningAttempt
from orchestrator.store.documents import replace_text

_REVIEW_SECONDS, _SAMPLE_SECONDS = 1.0, 0.1
_NOISE = 0.4
"""In runnable threads: what Ray and the driver add."""


class IdleCores:
    def __init__(self) -> None:
        self._lent: dict[Path, int] = {}
        self._loads: list[int] = []
        self._reviewed = self._sampled = time.monotonic()
        self._idle = 0
        """How many cores no other program has wanted either."""

    def is_due(self) -> bool:
        return bool(self._lent) or time.monotonic() - self._sampled >= _SAMPLE_SECONDS

    def lend(self, attempts: Collection[RunningAttempt], unreserved: float) -> None:
        """`unreserved` are the CPUs that the scheduler has given to nothing."""
        self._watch_load()
        self._sampled = now = time.monotonic()
        on_cpus = [attempt for attempt in attempts if not (attempt.command.gpus or attempt.command.service)]
        settled = [attempt.command for attempt in on_cpus if now - attempt.submitted_at > _REVIEW_SECONDS]
        each = min(math.floor(unreserved), self._idle) // len(on_cpus) if on_cpus else 0
        wanted = {command.cpus_file: each for command in settled if each > 0}
        with contextlib.suppress(OSError):
            for path in self._lent.keys() - wanted.keys():
                path.unlink(missing_ok=True)
            for command in settled:
                if each > 0 and self._lent.get(command.cpus_file) != each:
                    replace_text(command.cpus_file, f"{command.threads + each}\n")
        self._lent = wanted

    def _watch_load(self) -> None:
        """Threads that share a core run far slower than fewer would, so other programs count too."""
        with contextlib.suppress(OSError):  # Only Linux says how many threads are runnable now. One is ours.
            self._loads.append(int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1)
        if self._loads and time.monotonic() - self._reviewed >= _REVIEW_SECONDS:
            spare = (os.cpu_count() or 1) - fmean(self._loads)
            self._idle = max(0, sum(self._lent.values()) + math.floor(spare + _NOISE))
            self._loads, self._reviewed = [], time.monotonic()
