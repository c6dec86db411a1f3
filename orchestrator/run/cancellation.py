"""What the user has cancelled, by a signal or with `cancel`."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from orchestrator.store.coordination import take_cancel_requests
from orchestrator.store.layout import SegmentPaths


class Cancellation:
    def __init__(self, segment: SegmentPaths, notify: Callable[[str], None]) -> None:
        self.interrupts = 0
        """The first cancels the sweep, and the second cuts the grace short."""
        self.whole_sweep = False
        self.pausing = False
        """The whole sweep stops only for now, and goes on in the next run of its Slurm job."""
        self.trials: set[str] = set()
        self._segment = segment
        self._notify = notify

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        def count(number: int, _: object) -> None:
            # A closing terminal or a job manager may signal twice. Only a person's second Ctrl-C means "now".
            self.interrupts = self.interrupts + 1 if number == signal.SIGINT else max(self.interrupts, 1)

        # Under nohup a closed terminal is no reason to stop.
        hangups = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        before = {number: signal.signal(number, count) for number in (signal.SIGINT, signal.SIGTERM, *hangups)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def poll(self) -> bool:
        """Whether anything has been cancelled since the last call."""
        requests = take_cancel_requests(self._segment)
        self.trials.update(trial for trials in requests for trial in trials or ())
        if not self.whole_sweep and (self.interrupts or None in requests):
            self.whole_sweep = True
            self._notify("Cancelling. Running commands get their grace; Ctrl-C again kills them.")
            return True
        return bool(requests)
