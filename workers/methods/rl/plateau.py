"""Tells when the training reward has stopped rising."""

from dataclasses import dataclass, replace
from statistics import fmean

from workers.methods.rl.settings import RlSettings


@dataclass(frozen=True)
class Plateau:
    recent: tuple[float, ...] = ()
    best: float | None = None
    best_step: int = 0
    mark: float | None = None
    """The reward at the last rise that was large enough to count."""
    waited: int = 0

    def after(self, step: int, reward: float | None, settings: RlSettings) -> "Plateau":
        """A batch that could not be scored says nothing, either way."""
        if reward is None:
            return self
        now = replace(self, recent=(*self.recent, reward)[-settings.plateau_window :])
        if len(now.recent) < settings.plateau_window:
            return now
        mean = fmean(now.recent)
        if now.best is None or mean > now.best:
            now = replace(now, best=mean, best_step=step)
        if now.mark is None or mean > now.mark + settings.plateau_min_delta:
            return replace(now, mark=mean, waited=0)
        return replace(now, waited=now.waited + 1)

    def stop_reason(self, settings: RlSettings) -> str | None:
        if not settings.plateau_patience or self.waited < settings.plateau_patience:
            return None
        return (
            f"REWARD PLATEAU: No improvement for {self.waited} batches. "
            f"Best mean reward {self.best:.3f} at batch {self.best_step}."
        )
