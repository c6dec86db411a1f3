"""How times, figures and commands are written in the terminal."""

import os
import shlex
from pathlib import Path

from orchestrator.cli.main import PROGRAM
from orchestrator.store.documents import Json
from orchestrator.store.spending import Spending


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 60:
        return f"{seconds:.1f}s" if seconds < 10 else f"{int(seconds)}s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def dollars(amount: float | None) -> str:
    return "" if amount is None else f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${amount:.4f}"


def spending_words(spending: Spending) -> str:
    """Such as `2h05m, 1.9 GPU hours, $3.20`."""
    parts = [duration(spending.seconds), spending.gpu_hours and f"{figure(spending.gpu_hours)} GPU hours"]
    cost = (
        f"at least {dollars(spending.cost_usd)}"
        if spending.unpriced and spending.cost_usd
        else dollars(spending.cost_usd)
    )
    words = ", ".join(part for part in (*parts, cost) if part)
    return words + (f", and {counted(spending.untimed, 'lost attempt')} of unknown length" if spending.untimed else "")


def tie_words(best_first: list[float | None]) -> str:
    """Ranks are never shared, so a lead that is none must be owned up to."""
    tied = best_first.count(best_first[0]) if best_first else 0
    return f"The first {tied} are tied, and ranked in the order of their trials." if tied > 1 else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def stage_name(stage: Json) -> str:
    """The stage with its trials, such as `sft [lr-0.1 +2]`."""
    trials = stage["run_ids"]
    if stage["scope"] == "sweep" or trials == ["default"]:
        return str(stage["stage"])
    return f"{stage['stage']} [{trials[0]}{f' +{len(trials) - 1}' if len(trials) > 1 else ''}]"


class Place:
    """Paths and commands as they would be typed in the folder where the user is."""

    def __init__(self, root: Path, sweep: str, cwd: Path) -> None:
        self.root = root
        self.sweep = sweep
        self._cwd = cwd

    def path(self, path: str | os.PathLike[str]) -> str:
        """A relative path is taken from the root."""
        whole = self.root / path
        return str(whole.relative_to(self._cwd) if whole.is_relative_to(self._cwd) else whole)

    def command(self, verb: str, *more: str) -> str:
        return self.verb(verb, self.sweep, *more)

    def verb(self, *words: str) -> str:
        """A command that is not about this sweep alone."""
        root = [] if self.path("") == "outputs" else ["--root", self.path("")]
        return f"{PROGRAM} {shlex.join([*words, *root])}"
