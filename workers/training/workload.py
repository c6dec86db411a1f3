"""Times a run's steps and evaluations, and says what they would come to without the budget's caps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from workers.stage.work import Work
from workers.training.method import Method


@dataclass
class Workload:
    """The seconds of each step and evaluation of this attempt."""

    steps: list[float] = field(default_factory=list)
    evaluations: list[float] = field(default_factory=list)

    def work(self, method: Method, last_step: int, grows: str) -> Iterator[Work]:
        """`grows` is the setting that decides the number of steps."""
        if not self.steps:
            return
        # The first step warms up. What that takes is left among the costs that a run pays once.
        each, done = fmean(self.steps[1:] or self.steps), len(self.steps)
        step, evaluation = method.uncapped_factors(each)
        yield Work("steps", each * done, done, step.times(method.steps), last_step, grows)
        if self.evaluations:
            made, wanted = (sum(map(method.evaluates_at, range(last + 1))) for last in (last_step, method.steps))
            seconds, total = sum(self.evaluations), made if done < last_step else None
            yield Work("evaluations", seconds, len(self.evaluations), evaluation.times(wanted), total, grows)
