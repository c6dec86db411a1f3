"""For how long a score has not risen."""

from dataclasses import dataclass, replace
from statistics import fmean


@dataclass(frozen=True)
class Plateau:
    recent: tuple[float, ...] = ()
    best: float | None = None
    best_step: int = 0
    mark: float | None = None
    """The score at the last rise that was large enough to count."""
    waited: int = 0

    def after(self, step: int, score: float | None, min_delta: float, window: int = 1) -> "Plateau":
        """With one more score, which counts as the mean of the last `window`. None changes nothing."""
        if score is None:
            return self
        now = replace(self, recent=(*self.recent, score)[-window:])
        if len(now.recent) < window:
            return now
        mean = fmean(now.recent)
        if now.best is None or mean > now.best:
            now = replace(now, best=mean, best_step=step)
        if now.mark is None or mean > now.mark + min_delta:
            return replace(now, mark=mean, waited=0)
        return replace(now, waited=now.waited + 1)

    def outlasts(self, patience: int | None) -> bool:
        return patience is not None and self.waited >= patience
