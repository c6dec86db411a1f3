"""Why RL ends early: a reward that has stopped rising or scores nothing, or resources that have run out."""

from collections.abc import Mapping
from dataclasses import asdict

from workers.envs.registry import Resources
from workers.methods.rl.rollouts import Selection
from workers.methods.rl.settings import RlSettings
from workers.stage.errors import StageError
from workers.training.method import State
from workers.training.plateau import Plateau
from workers.training.ranks import Ranks

# A reward that has scored nothing in this many steps is broken, not unlucky.
_UNSCORED_STEPS = 3


def plateau_reason(plateau: Plateau, settings: RlSettings) -> str | None:
    if not plateau.outlasts(settings.plateau_patience):
        return None
    return (
        f"REWARD PLATEAU: No improvement for {plateau.waited} batches. "
        f"Best mean reward {plateau.best:.3f} at batch {plateau.best_step}."
    )


class EarlyStopping:
    def __init__(self, settings: RlSettings, resources: Resources, ranks: Ranks) -> None:
        self._settings, self._resources, self._ranks = settings, resources, ranks
        self._plateau, self._cut_short = Plateau(), False
        self._reason: str | None = None

    @property
    def has_plateaued(self) -> bool:
        return self._plateau.outlasts(self._settings.plateau_patience)

    @property
    def cut_short(self) -> bool:
        """Whether the resources ran out in the middle of a step."""
        return self._cut_short

    def observe(self, chosen: Selection, step: int, total_steps: int, totals: Mapping[str, float]) -> None:
        groups = chosen.batch
        errors = [e.reward.error for group in groups for e in group.episodes if e.reward.value is None]
        never_scored = not any(g.rewards for g in groups) and totals.get("samples", 0) == totals.get("unscored", 0)
        self._cut_short |= chosen.cut_short or any(map(self._resources.aborted, errors))
        if never_scored and not self._cut_short and step >= min(_UNSCORED_STEPS, total_steps):
            raise StageError(f"no episode could be scored in {step} steps. Mend the reward: {errors[0]}")
        if errors and self._ranks.is_main:
            print(f"Leaving out {len(errors)} episodes that could not be scored: {errors[0]}", flush=True)
        # The episodes that ended before the budget did are no fair sample.
        reward, settings = None if self._cut_short else chosen.reward, self._settings
        self._plateau = self._plateau.after(step, reward, settings.plateau_min_delta, settings.plateau_window)

    def reason(self, done: int, paid_ahead: bool = False) -> str | None:
        """Why no step should follow step `done`. All ranks must ask together.

        With `paid_ahead`, the next step's episodes were begun in time, and to drop them would waste what they cost.
        """
        self._reason = plateau_reason(self._plateau, self._settings)
        if not self._reason and self._on_any_rank(self._resources.exhausted()) and not self._on_any_rank(paid_ahead):
            self._reason = self._resources.stop_reason(done)
        return self._reason

    def final_reason(self, done: int) -> str | None:
        """Why the run ended early, even if it was its last step that the budget cut short."""
        return self._reason or (self._resources.stop_reason(done) if self._cut_short else None)

    def state_dict(self) -> State:
        return {"plateau": asdict(self._plateau), "cut_short": self._cut_short}

    def load_state_dict(self, state: State) -> None:
        self._plateau = Plateau(**state.get("plateau", {}))
        # The limit may have been raised since.
        self._cut_short = state.get("cut_short", False) and self._resources.exhausted()

    def _on_any_rank(self, holds: bool) -> bool:
        return any(self._ranks.all_gather([holds]))
