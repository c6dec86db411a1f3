"""Asks Optuna for the next settings to try, and tells it what came of earlier ones."""

import zlib
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from orchestrator.plan.overrides import Override
from orchestrator.plan.plan import Params
from orchestrator.plan.settings import SearchSettings
from orchestrator.plan.trials import params_text
from orchestrator.search.space import Space, position, rounded

_MOST_REPEATS = 40
# TPE keeps returning to what it likes, even if that has been tried or cannot run.
_MISSES_BEFORE_RANDOM = 4


class Suggester:
    """Higher scores are better. The study lives in memory, and is rebuilt from the sweep's records at each launch."""

    def __init__(self, space: Space, settings: SearchSettings, earlier: list[Params]) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space = space
        self._settings = settings
        self._distributions = {axis.key: _distribution(axis) for axis in space.searched}
        self._study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler())
        self._trials: dict[str, optuna.Trial] = {}
        self._accepted, self._misses = len(earlier), 0
        for suggestion in earlier:
            self._enqueue(suggestion)

    def ask(self) -> Params | None:
        """Settings that have not been suggested before, to be accepted or rejected. None if there are none left."""
        for _ in range(_MOST_REPEATS):
            if (suggestion := self._draw()) is not None:
                return suggestion
        # Random draws take long to find the last few points of a small space.
        for left in self._space.everything() or ():
            if params_text(left) not in self._trials:
                self._enqueue(left)
                return left
        return None

    def accept(self) -> None:
        self._accepted, self._misses = self._accepted + 1, 0

    def tell_score(self, suggestion: Params, score: float) -> None:
        self._study.tell(self._trials[params_text(suggestion)], score)

    def tell_pruned(self, suggestion: Params, reached: tuple[int, float] | None = None) -> None:
        """It ranks below all that have a score: by the step and value at which it was pruned, or else last."""
        trial = self._trials[params_text(suggestion)]
        if reached:
            trial.report(reached[1], reached[0])
        self._study.tell(trial, state=TrialState.PRUNED)

    def tell_ignored(self, suggestion: Params) -> None:
        """The sampler learns nothing from it."""
        self._study.tell(self._trials[params_text(suggestion)], state=TrialState.FAIL)

    def _enqueue(self, suggestion: Params) -> None:
        self._study.enqueue_trial({axis.key: _encoded(axis, suggestion[axis.key]) for axis in self._space.searched})
        self._trials[params_text(suggestion)] = self._study.ask(self._distributions)

    def _draw(self) -> Params | None:
        # Seeded for each draw, so that a resumed search goes on as an unbroken one would.
        seed = zlib.crc32(f"{self._settings.seed} {self._accepted} {self._misses}".encode())
        if self._settings.method == "tpe" and self._misses < _MISSES_BEFORE_RANDOM:
            self._study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=self._settings.startup)
        else:
            self._study.sampler = optuna.samplers.RandomSampler(seed)
        self._misses += 1
        trial = self._study.ask(self._distributions)
        suggestion = {axis.key: _decoded(axis, trial.params[axis.key]) for axis in self._space.searched}
        # The study learns from the rounded values, which are those that run and those that a resumed search has.
        self._study.tell(trial, state=TrialState.FAIL)
        if params_text(suggestion) in self._trials:
            return None
        self._enqueue(suggestion)
        return suggestion


def _distribution(axis: Override) -> BaseDistribution:
    """Optuna sees a listed value as its position, so that lists and mappings can be choices too."""
    if axis.is_interval:
        kind = IntDistribution if isinstance(axis.values[0], int) else FloatDistribution
        return kind(axis.values[0], axis.values[1], log=axis.spacing == "log")
    if axis.spacing == "ordered":
        return IntDistribution(0, len(axis.values) - 1)
    return CategoricalDistribution(range(len(axis.values)))


def _encoded(axis: Override, value: Any) -> Any:
    return value if axis.is_interval else position(axis, value)


def _decoded(axis: Override, value: Any) -> Any:
    if not axis.is_interval:
        return axis.values[value]
    return value if isinstance(axis.values[0], int) else rounded(axis, value)
